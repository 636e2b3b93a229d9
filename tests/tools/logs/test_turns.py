"""Each format gives the tokens that a server would have seen, by the real model's template."""

import functools
import json

import pytest

from echodraft.tokenizer import TokenizerSource
from echodraft.tools.logs.report import LogError
from echodraft.tools.logs.turns import Log
from tests.rigs.commands import write_lines
from tests.rigs.server import model_path

SYSTEM, USER, ANSWER = (
    {"role": role, "content": text}
    for role, text in (("system", "Be brief."), ("user", "Hi there"), ("assistant", "Hello!"))
)
ASKED = {"messages": [SYSTEM, USER]}
RESPONSE = {"choices": [{"index": 0, "message": ANSWER}]}
PROMPT = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi there<|im_end|>\n"
    "<|im_start|>assistant\n"
)
CALL = {"id": "1", "function": {"name": "look", "arguments": '{"at": 1}'}}


@functools.cache
def tokenizer():
    return TokenizerSource(model_path()).load()


@pytest.fixture
def read(tmp_path):
    """Each request as text. The last log is left in `read.log`."""

    def read(*records, template=None):
        read.log = Log(write_lines(tmp_path / "log", records), chat_template=template)
        read.log.tokenizer = tokenizer()
        decode = tokenizer().decode
        return [(decode(turn.prompt.tolist()), decode(turn.output)) for turn in read.log.turns()]

    return read


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


PARTS = [{"type": "text", "text": "Hi "}, {"type": "image_url"}, {"type": "text", "text": "there"}]
CHATS = {
    "messages": {"messages": [SYSTEM, USER, ANSWER]},
    "content parts": {"messages": [SYSTEM, {**USER, "content": PARTS}, ANSWER]},
    "developer": {"messages": [{**SYSTEM, "role": "developer"}, USER, ANSWER]},
    "pair": {"request": ASKED, "response": RESPONSE},
    "pair as strings": {"request": json.dumps(ASKED), "response": json.dumps(RESPONSE)},
    "pair with bodies": {"request": {"body": ASKED}, "response": {"body": RESPONSE}},
    "batch": {"body": ASKED, "response": {"status_code": 200, "body": RESPONSE}},
    "flat pair": ASKED | RESPONSE,
    "text response": ASKED | {"response": "Hello!"},
    "message response": {"request": ASKED, "response": ANSWER},
    "messages as prompt": {"prompt": [SYSTEM, USER], "completion": [ANSWER]},
    "ShareGPT": {
        "conversations": sharegpt(("system", "Be brief."), ("human", "Hi there"), ("gpt", "Hello!"))
    },
    "ShareGPT with a system key": {
        "system": "Be brief.",
        "conversations": sharegpt(("human", "Hi there"), ("gpt", "Hello!")),
    },
}


@pytest.mark.parametrize("form", CHATS)
def test_chats(read, form):
    assert read(CHATS[form]) == [(PROMPT, "Hello!<|im_end|>")]


def test_completions_go_through_no_template(read):
    prompt, output = tokenizer().encode("Once upon"), tokenizer().encode(" a time")
    records = (
        {"prompt": "Once upon", "completion": " a time"},
        {"request": {"prompt": "Once upon"}, "response": {"choices": [{"text": " a time"}]}},
        {"request": {"text": "Once upon"}, "response": {"text": "?", "output_ids": output}},
        {"prompt_token_ids": prompt, "output_token_ids": output, "prompt": "?"},
        {"input_ids": prompt, "output_ids": output},
        {"prompt": prompt, "completion": output},
    )
    assert read(*records) == [("Once upon", " a time")] * len(records)


def test_the_models_own_template_is_applied_to_every_turn(read):
    messages = [USER, ANSWER, {"role": "user", "content": "More"}, ANSWER]
    read({"messages": messages})
    for turn, end in zip(read.log.turns(), (1, 3), strict=True):
        expected = tokenizer().apply_chat_template(messages[:end], add_generation_prompt=True)
        assert turn.prompt.tolist() == expected["input_ids"]
    assert "SmolLM" in tokenizer().decode(turn.prompt.tolist())  # its default system prompt


def test_of_a_pair_only_the_responses_were_generated(read):
    request = {"messages": [USER, {**ANSWER, "content": "Earlier"}, USER]}
    choices = [{"message": {**ANSWER, "content": text}} for text in ("A", '{"output": 1}')]
    failed = {"request": request, "response": {"error": {"message": "overloaded"}}}
    requests = read({"request": request, "response": {"choices": choices}}, failed)
    assert [output for _, output in requests] == ["A<|im_end|>", '{"output": 1}<|im_end|>']
    assert read.log.notes == ["Records with no answer: 1."]


def test_what_a_template_drops_is_put_back_and_noted(read):
    answer = {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Hm"}
    [(_, output)] = read({"messages": [USER, answer]})
    call = '<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call>'
    assert output == f"<think>\nHm\n</think>\n\n{call}<|im_end|>"
    assert len(read.log.notes) == 2


def test_an_unknown_role_is_noted(read):
    assert (
        len(read({"messages": [USER, {**ANSWER, "role": "agent"}, {**ANSWER, "role": " GPT"}]}))
        == 1
    )
    assert "unknown role" in read.log.notes[0]


def test_a_template_with_tools_gets_them_and_parsed_arguments(read):
    template = (
        "{{ tools[0].name if tools }};{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.at }})"
        "{% endfor %};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    record = {
        "tools": [{"name": "T"}],
        "messages": [USER, {"role": "assistant", "tool_calls": [CALL]}],
    }
    assert read(record, template=template) == [("T;user:Hi there;assistant:", "look(1);")]
    assert read.log.notes == []


def test_a_template_that_rewords_the_prompt_once_it_is_answered(read):
    template = (
        "{{ 'NOW ' if add_generation_prompt }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    )
    assert read({"messages": [USER, ANSWER]}, template=template) == [("[Hi there][", "Hello!]")]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (5, "a record must be an object"),
        ({"text": "hi"}, 'expected "messages".*found "text"'),
        ({"prompt": "hi"}, 'the prompt has no "completion"'),
        ({"messages": "hi"}, "the messages must be a list"),
        ({"messages": [{"content": "hi"}]}, 'a message has no "role"'),
        ({"messages": [{"role": "user", "text": "hi"}]}, 'a message has no "content"'),
        ({"messages": [{**USER, "content": 5}]}, '"content" must be'),
        ({"messages": [{**USER, "content": [{"type": "mystery"}]}]}, "a content part is neither"),
        ({"messages": [{**ANSWER, "tool_calls": [{}]}]}, "a tool call needs"),
        ({"messages": [{**USER, "content": "\ud800"}, ANSWER]}, "the text has half of a surrogate"),
        ({"request": ASKED, "response": {"status": 200}}, "a response needs"),
        ({"input_ids": [1.5], "output_ids": [1]}, "expected a string or a list of token ids"),
        ({"input_ids": [1], "output_ids": [1 << 40]}, "a token id does not fit"),
    ],
)
def test_a_bad_record_is_named(read, record, cause):
    with pytest.raises(LogError, match=f"line 2: {cause}"):
        read(CHATS["messages"], record)


def test_a_template_that_raises(read):
    with pytest.raises(LogError, match=r"line 1: the chat template fails.*roles must alternate"):
        read(CHATS["messages"], template="{{ raise_exception('roles must alternate') }}")
