"""What both engines' streams must do. Each engine's `test_streams` supplies `front_end`.

The events under speculation are compared with those of the stock engine at one token a step, so
logprobs, usage and the cuts between events count as much as the assembled answer.
"""

import pytest

from echodraft.plugin.streams import Replay
from tests.rigs import answers, spelling
from tests.rigs.answers import CALLS, SENTENCE, THOUGHT
from tests.rigs.front_end import CHAT, MESSAGES, RESPONSES, Script, assemble, request_body

THINKING = {"thinking": True, "enable_thinking": True, "reasoning_effort": "high"}
PARSERS = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
CALLING = answers.write_calls(answers.TOOL_FORMATS["hermes"], 2)
WHOLE = answers.reasoning_answer("qwen3", SENTENCE + answers.SKIPPED + CALLING)
USAGE = {"include_usage": True, "continuous_usage_stats": True}


def streamed(front_end, answer, route=CHAT, **fields):
    """The events of an answer, once they are known not to depend on the steps."""
    token_ids = spelling.encode(front_end.tokenizer, answer)
    return front_end.assert_streams_as_plain(route, request_body(route, **fields), token_ids)


def check_tool_parser(front_end, name, *, finds_calls=True):
    texts = answers.tool_answers(name)
    if name == "ergo":  # its prompt opens the reasoning
        texts = [f"{THOUGHT}<ctrl2>{text}" for text in texts]
    found = [assemble(streamed(front_end, text)) for text in texts]
    assert any(answer.has_call(*CALLS[0]) for answer in found) == finds_calls, found


def check_reasoning_parser(front_end, name):
    text = answers.reasoning_answer(name)
    answer = assemble(streamed(front_end, text, tools=None, chat_template_kwargs=THINKING))
    # Those that append a tag leave the reasoning in the content.
    assert THOUGHT in (answer.content if "append" in name else answer.reasoning), answer
    assert SENTENCE in answer.content, answer


def check_harmony(front_end, route):
    """The parser of gpt-oss reads ids, in a vocabulary of its own."""
    thought = answers.reasoning_answer("gpt-oss").partition("<|channel|>final")[0]
    texts = answers.reasoning_answer("gpt-oss"), thought + answers.tool_answers("openai")[0]
    final, calling = (
        assemble(front_end.assert_streams_as_plain(route, request_body(route), token_ids))
        for token_ids in map(spelling.encode_harmony, texts)
    )
    assert (final.reasoning, final.content) == (THOUGHT, SENTENCE), final
    assert calling.has_call(*CALLS[0]), calling


class StreamCases:
    @pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
    def test_each_route(self, front_end, route):
        front_end.configure(**PARSERS)
        answer = assemble(streamed(front_end, WHOLE, route))
        assert THOUGHT in answer.reasoning, answer
        assert SENTENCE in answer.content, answer
        assert all(answer.has_call(*call) for call in CALLS), answer

    @pytest.mark.parametrize(
        ("route", "tool_choice", "form"),
        [
            (CHAT, "required", answers.REQUIRED),
            (CHAT, {"type": "function", "function": {"name": CALLS[0][0]}}, None),
            (RESPONSES, "required", answers.REQUIRED),
            (RESPONSES, {"type": "function", "name": CALLS[0][0]}, None),
        ],
    )
    def test_a_call_that_a_schema_forces(self, front_end, route, tool_choice, form):
        front_end.configure(tool_parser="pythonic")
        text = answers.write_calls(form or self.NAMED_CALL, 1)
        answer = assemble(streamed(front_end, text, route, tool_choice=tool_choice))
        assert answer.has_call(*CALLS[0]), answer

    @pytest.mark.parametrize("interval", [1, 4])
    @pytest.mark.parametrize(
        "fields",
        [
            {"logprobs": True, "top_logprobs": 2, "stream_options": USAGE},
            {"n": 3, "logprobs": True, "stream_options": {"include_usage": True}},
            {"stop": ["the skies are", "Zürich or"], "logprobs": True},
        ],
        ids=["logprobs and usage", "three choices", "stop strings that only begin"],
    )
    def test_a_whole_answer(self, front_end, fields, interval):
        front_end.configure(**PARSERS, interval=interval)
        events = streamed(front_end, WHOLE, **fields)
        assert assemble(events).finish_reason == "tool_calls"
        assert (
            sum(bool(each["choices"] and each["choices"][0].get("logprobs")) for each in events) > 9
        )

    @pytest.mark.parametrize("interval", [1, 4])
    @pytest.mark.parametrize("stop", ["skies of Z", "京 🌦", "ok"])
    def test_a_stop_string(self, front_end, stop, interval):
        front_end.configure(**PARSERS, interval=interval)
        answer = assemble(streamed(front_end, WHOLE, stop=stop, stream_options=USAGE))
        assert SENTENCE.partition(stop)[0] in answer.content, answer
        assert stop not in answer.content, answer

    def test_a_stop_string_that_is_kept(self, front_end):
        front_end.configure(**PARSERS)
        answer = assemble(streamed(front_end, WHOLE, stop="skies of", **self.KEEP_STOP))
        assert answer.content.endswith("skies of"), answer

    def test_a_length_limit_at_each_byte_of_a_character(self, front_end):
        front_end.configure(reasoning_parser="qwen3")
        for limit in range(1, 8):
            answer = assemble(streamed(front_end, "<think>🌦 at last", tools=None, max_tokens=limit))
            assert answer.finish_reason == "length"

    @pytest.mark.parametrize("skips", [True, False])
    def test_special_tokens(self, front_end, skips):
        front_end.configure(reasoning_parser="step3")
        events = streamed(front_end, WHOLE, tools=None, skip_special_tokens=skips)
        assert (answers.SKIPPED not in assemble(events).content) == skips

    @pytest.mark.parametrize(
        ("parsers", "route", "fields", "ours"),
        [
            ({}, CHAT, {"tools": None}, True),
            (PARSERS, CHAT, {"stream": False}, True),
            (PARSERS, "/v1/completions", {"prompt": "Hello", "max_tokens": 99}, True),
            (PARSERS, CHAT, {}, False),
        ],
        ids=["no parser", "no stream", "a route with no parser", "a server without echodraft"],
    )
    def test_what_is_left_alone(self, front_end, monkeypatch, parsers, route, fields, ours):
        monkeypatch.delattr(Replay, "split")
        front_end.configure(**parsers)
        script = Script(spelling.encode(front_end.tokenizer, WHOLE), seed=1)
        events = front_end.stream(route, request_body(route, **fields), script, ours=ours)
        assert len(events) < len(script.token_ids) / 2
        assert not any("error" in event for event in events)
