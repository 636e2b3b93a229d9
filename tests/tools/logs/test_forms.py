"""What is particular to each form. `cli/test_log_forms.py` takes them all end to end."""

import copy
import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echodraft.tools.ab.workload import read_groups
from echodraft.tools.logs.generated import Completion, generated
from echodraft.tools.logs.reader import Reader
from echodraft.tools.logs.report import LogError
from tests.tools.logs import samples
from tests.tools.logs.samples import CHUNKS, LANGFUSE, LITELLM, LOGS, REQUEST, RESPONSE, otlp, sse

ASKED = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def read(tmp_path):
    """Each answer's text or ids. A string is a line as it is. `read.reader` is the latest."""

    def answers(exchange):
        for one in generated(exchange, read.reader.report):
            yield one if isinstance(one, Completion) else one.messages[-1].content

    def read(*records, **options):
        lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
        (tmp_path / "log").write_text("\n".join(lines))
        read.reader = Reader([tmp_path / "log"], **options)
        return list(read.reader.read(answers))

    read.notes = lambda: " ".join(read.reader.report.notes)
    read.bodies = lambda: [request.body for request in read_groups(read.reader, 9, 1)[0].requests]
    return read


def answered(response):
    return {"request": ASKED, "response": response}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (answered(json.dumps(RESPONSE)[:-30]), "the response is cut off"),
        (answered(repr(RESPONSE)), "the response is cut off, or is not JSON"),
        (answered("ChatCompletion(id='1', choices=[])"), "the response is cut off, or is not JSON"),
        (answered(sse(CHUNKS)[:300]), "the stream is cut off inside an event"),
        (answered(sse([{"token": {"text": "a"}}])), "the stream is not OpenAI's or Anthropic's"),
        (answered(json.dumps({"result": RESPONSE})), "the response holds a body or a stream"),
        (answered(repr(sse(CHUNKS).encode())), "the response holds a body or a stream"),
        (answered(sse(CHUNKS)[40:]), "the response holds a body or a stream"),
        (answered(CHUNKS[2]), "the response is one chunk of a stream"),
        (answered(["Hel", "lo"]), "expected text, token ids, messages or chunks"),
        (
            answered(json.dumps({"candidates": [], "usageMetadata": {}})),
            'a response needs "choices".*found candidates',
        ),
        (answered("[REDACTED]"), "the text was redacted"),
        (answered("a... (litellm_truncated skipped 90 chars) ...z"), "the text was truncated"),
        (LITELLM | {"messages": "redacted-by-litellm"}, "the text was redacted"),
        (LITELLM | {"messages": "{}"}, "it has no messages. Set store_prompts_in_spend_logs"),
        (LANGFUSE | {"input": ""}, 'the generation has no "input"'),
        (LANGFUSE | {"input": LANGFUSE["input"][:50]}, "the messages must be a list"),
        (otlp(samples.GEN_AI | {"gen_ai.input.messages": '[{"ro'}), "gen_ai.input.messages is cut"),
        ({"prompt": None, "completion": "a"}, '"prompt" is empty'),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "expected .*--request-field"),
        ({"prompt": repr(ASKED["messages"]), "completion": "a"}, "the prompt holds messages, but"),
        (REQUEST | {"tools": "[" * 100_000}, '"tools" is not valid JSON, or is nested too deeply'),
    ],
)
def test_what_would_be_misread_is_refused(read, record, cause):
    with pytest.raises(LogError, match=f"line 1: {cause}"):
        read(record)


@pytest.mark.parametrize(
    "record",
    [
        answered({"status_code": 502, "body": "Bad Gateway"}),
        answered("Bad Gateway") | {"status": 502},
        answered(json.dumps({"type": "error", "error": {"type": "overloaded_error"}})),
        answered(sse([{"error": {"message": "out of memory"}}])),
        LITELLM | {"status": "failure", "response": "Timeout"},
        LANGFUSE | {"level": "ERROR", "output": "Timeout"},
    ],
)
def test_an_error_is_no_answer(read, record):
    assert read(record) == []
    assert sum(read.reader.report.forms.values()) == 1


@pytest.mark.parametrize("text", ['{"choices": ["a", "b"]}', '[{"type": "dog"}]', "data: {x}", "7"])
def test_the_models_own_text_may_look_like_a_response(read, text):
    message = {"choices": [{"message": {"content": json.dumps(RESPONSE)}}]}
    assert read(ASKED | {"completion": text}, answered(message)) == [text, json.dumps(RESPONSE)]
    assert ("Answers in JSON" in read.notes()) == (text[0] in "{[")


@pytest.mark.parametrize("text", ['{"done": true}', '{"error": null, "sum": 3}', "[]", "{}"])
def test_a_data_sets_response_may_be_the_models_json(read, text):
    assert read({"prompt": "?", "response": text}) == [("?", text)]


def test_a_plain_record_may_have_fields_like_an_exporters(read):
    fields = {"type": "LLM", "trace_id": "1", "span_id": "2", "attributes": {}, "call_type": "chat"}
    assert read(answered("Hello") | fields, ASKED | fields | {"output": "Hi"}) == ["Hello", "Hi"]


def test_the_choices_of_a_stream_are_kept_apart(read):
    chunks = [{"choices": [{"index": n % 2, "text": text}]} for n, text in enumerate("abcd")]
    record = {"request": {"prompt": "?", "n": 2}, "response": sse(chunks)}
    assert read(record) == [("?", "ac"), ("?", "bd")]


def test_an_echoed_prompt_was_not_generated(read):
    assert read({"prompt": "One,", "echo": True, "completion": "One, two"}) == [("One,", " two")]


def test_what_is_left_out_is_reported(read):
    search = {"type": "web_search_call", "id": "1"}
    request = {"input": "Hi", "previous_response_id": "r0", "tools": [{"type": "web_search"}]}
    read(
        {"request": request, "response": {"object": "response", "output": [search]}},
        {"request": {"model": "e", "input": "Hi"}, "response": {"object": "list", "data": []}},
        {"prompt": "a", "completion": "b", "context": "c"},
        otlp({"gen_ai.operation.name": "chat"}),
    )
    for text in "'web_search_call'", "'web_search'", "earlier turns", "embeddings", "used: context":
        assert text in read.notes()
    assert "CAPTURE_MESSAGE_CONTENT" in read.notes()


def numbered(*prompt, answers=({"content": "Yes"},)):
    attributes = samples.numbered("gen_ai.prompt", prompt)
    return dict([*attributes, *samples.numbered("gen_ai.completion", answers)])


def test_openllmetrys_content_parts_are_read_and_other_json_stays_text(read):
    call = {"type": "tool_use", "id": "c1", "name": "inspect", "input": {}}
    rows = json.dumps([{"type": "image", "size": 3}])
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Fine"}
    parts = [{"type": "text", "text": "Hi"}]
    said = ("user", parts), ("assistant", [call]), ("user", [result])
    prompt = [{"role": role, "content": json.dumps(content)} for role, content in said]
    assert read(otlp(numbered(*prompt, {"role": "user", "content": rows}))) == ["Yes"]
    question, called, returned, last = read.bodies()[0]["messages"]
    assert (question["content"], last["content"]) == (parts, rows)
    assert called["tool_calls"][0]["function"]["name"] == "inspect"
    assert (returned["role"], returned["content"]) == ("tool", "Fine")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([{"role": "thinking", "content": "Hm"}, {"role": "assistant", "content": "Yes"}], ["Yes"]),
        ([{"role": "assistant", "refusal": "No"}], ["No"]),
        ([{"content": "Yes"}, {"finish_reason": "content_filter", "content": "FILTERED"}], ["Yes"]),
    ],
)
def test_openllmetrys_answers_are_what_the_model_wrote(read, answers, expected):
    assert read(otlp(numbered(*ASKED["messages"], answers=answers))) == expected


def test_a_span_that_lost_attributes_is_left_out_with_the_cause(read):
    whole = numbered(*ASKED["messages"] * 2)
    counted = {"spanId": "a", "attributes": whole, "droppedAttributesCount": 1}
    headless = {key: value for key, value in whole.items() if "prompt.0" not in key}
    for span in counted, otlp(headless):
        assert read(span, otlp(whole)) == ["Yes"]
        assert "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in read.notes()


def test_options_are_sent_under_openais_names(read):
    schema = {"type": "json_schema", "schema": samples.SCHEMA}
    anthropic = samples.ANTHROPIC_REQUEST | {"stop_sequences": ["."], "metadata": {"user_id": "u"}}
    anthropic |= {"tool_choice": {"type": "tool", "name": "inspect"}}
    responses = samples.RESPONSES_REQUEST | {"text": {"format": schema}, "store": True}
    responses |= {"tool_choice": {"type": "function", "name": "inspect"}}
    read({"request": anthropic | {"output_config": {"format": schema}}}, {"request": responses})
    expected = REQUEST | {
        "tool_choice": {"type": "function", "function": {"name": "inspect"}},
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "response", "schema": samples.SCHEMA},
        },
    }
    assert read.bodies() == [expected | {"stop": ["."]}, expected]


def test_a_tables_options_are_sent_with_their_types(tmp_path):
    rows = "Prompt, Max Tokens, Temperature, Ignore EOS, Stop, Owner", "7, 4.0, 0.5, TRUE, 1, me"
    (tmp_path / "a.csv").write_text("\n".join(rows))
    [request] = read_groups(Reader([tmp_path / "a.csv"]), 9, 1)[0].requests
    expected = {"prompt": "7", "max_tokens": 4, "temperature": 0.5, "ignore_eos": True, "stop": "1"}
    assert json.dumps(request.body, sort_keys=True) == json.dumps(expected, sort_keys=True)


def batch(name, text=None):
    if text:
        return {"custom_id": name, "response": {"body": {"choices": [{"text": text}]}}}
    return {"custom_id": name, "body": {"prompt": name}}


def test_batch_results_come_in_any_order(read):
    records = *map(batch, "abc"), batch("c", "C"), batch("z", "Z"), batch("a", "A")
    assert read(*records) == [("c", "C"), ("a", "A")]
    assert "request is in none of the files: 1." in read.notes()
    assert "result is in none of the files: 1." in read.notes()
    with pytest.raises(LogError, match=r"line 2: the custom_id 'a' is also in .*line 1"):
        read(batch("a"), batch("a"))


def test_a_batch_is_joined_without_being_held_in_memory(tmp_path):
    names = [f"{n} {'x' * 10_000}" for n in range(400)]
    records = [*map(batch, names), *(batch(name, "y") for name in names)]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
    tracemalloc.start()
    count = sum(Reader([tmp_path / "log"]).read(lambda exchange: [bool(exchange.pair.response)]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < 3 << 20) == (400, True)  # the requests have 8 MB


def test_an_export_that_is_newest_first_is_read_oldest_first(read):
    rows = [
        LANGFUSE | {"id": n, "start_time": f"2025-01-0{n}", "output": f"{n}"} for n in (3, 1, 2)
    ]
    assert read(*rows) == ["1", "2", "3"]


def vllm(message):
    return f"(APIServer pid=1) DEBUG 01-01 00:00:00 [serve/.../request_logger.py:9] {message}"


def vllm_request(name, ids):
    details = (
        f"Request {name} details: prompt: None, prompt_token_ids: {ids}, prompt_embeds shape: ."
    )
    return details, f"Received request {name}: params: SamplingParams(n=1), lora_request: None."


def vllm_answer(name, ids):
    start = f"Generated response {name}"
    return f"{start} details: output_token_ids: {ids}", f"{start}: output: '', finish_reason: stop"


def in_a_container(message):
    return f"pod-1 | {vllm(message)}\x1b[0m".replace("DEBUG", "\x1b[37mDEBUG\x1b[0m")


def as_json_log(message):
    fields = {"asctime": "", "levelname": "INFO", "name": "vllm.x", "processName": "APIServer"}
    return fields | {"message": message}


@pytest.mark.parametrize("line", [vllm, as_json_log, in_a_container])
def test_vllms_requests_overlap(read, line):
    messages = (
        *("Started", *vllm_request("a-1", [1]), *vllm_request("a-12", [2])),
        *(*vllm_answer("gone", [9]), *vllm_answer("a-12", [4]), *vllm_answer("a-1", [3])),
        *vllm_request("aborted", [5]),
    )
    assert read("Loading: 50%|", *map(line, messages)) == [([2], [4]), ([1], [3])]
    assert "Answers whose request is not in the log: 1." in read.notes()
    assert [body["prompt"] for body in read.bodies()] == [[2], [1], [5]]


def test_a_vllm_log_that_lacks_text_says_how_to_get_it(read):
    _, received = vllm_request("a", [1])
    with pytest.raises(LogError, match=r"VLLM_LOGGING_LEVEL=DEBUG and --enable-log-requests"):
        read(vllm(received))
    with pytest.raises(LogError, match=r"cut this text off at 2.*--max-log-len"):
        read(*map(vllm, ["non-default args: {'max_log_len': 2}", *vllm_request("a", [1, 2])]))


def sglang(request, out):
    out = out | {"meta_info": {"completion_tokens": 2}}
    event = {"timestamp": "", "event": "request.finished", "obj": request, "out": out}
    return f"[2025-01-01 00:00:00] {json.dumps(event)}"


def test_sglangs_two_formats(read):
    request = (
        "R(text='a' ... 'z', input_ids=[1], sampling_params={'top_k': -1, 'max_new_tokens': 2})"
    )
    out = "{'output_ids': [2, 3], 'meta_info': {'completion_tokens': 2, 'latency': inf}}"
    probe = sglang({"rid": "HEALTH_CHECK_1", "input_ids": [0]}, {"output_ids": [1, 1]})
    lines = f"[2025-01-01 00:00:00 TP0] Finish: obj={request}, out={out}", "INFO: 200 OK", probe
    assert read(*lines, sglang({"text": "a"}, {"text": "b"})) == [([1], [2, 3]), ("a", "b")]
    assert read.bodies()[0] == {"prompt": [1], "top_k": -1, "max_tokens": 2, "temperature": 0}


@pytest.mark.parametrize(
    ("fields", "out", "cause"),
    [
        ({}, {}, "logged no prompt.*--log-requests-level 3"),
        ({"input_ids": [1, "...", 2]}, {"output_ids": [1, 2]}, "left out the middle"),
        ({"input_ids": [1]}, {"output_ids": [2]}, "1 of the 2 tokens"),
    ],
)
def test_an_sglang_log_that_lacks_text_says_how_to_get_it(read, fields, out, cause):
    with pytest.raises(LogError, match=cause):
        read(sglang(fields, out))


def test_a_user_who_pastes_a_servers_log_has_not_written_one(read):
    texts = vllm(vllm_request("a", [1])[1]), sglang({"text": "a"}, {"text": "b"})
    records = [json.dumps({"prompt": text, "completion": "Hm"}, indent=1) for text in texts]
    assert read(*records) == [(text, "Hm") for text in texts]


def fields_in(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from fields_in(value[key])


@settings(max_examples=400)
@given(st.sampled_from(sorted(LOGS)), st.data())
def test_a_damaged_record_is_read_or_refused(tmp_path_factory, name, data):
    records = copy.deepcopy(LOGS[name][0])
    holder, key = data.draw(st.sampled_from(list(fields_in(records))))
    holder[key] = data.draw(st.sampled_from([None, 5, 1e999, "", "\ud800", [], [5], {}, [{}]]))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_text("\n".join(map(json.dumps, records)))
    reader = Reader([path], skip_bad=True)
    for one in reader.read(lambda exchange: generated(exchange, reader.report)):
        assert isinstance(one, Completion) or all(type(m.content) is str for m in one.messages)
    with suppress(LogError):
        json.dumps(read_groups(reader, 9, 1), allow_nan=False)
