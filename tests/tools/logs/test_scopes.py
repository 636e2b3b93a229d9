"""A request keeps its tenant's scope in every form of log."""

import json

import pytest

from echodraft.tools.logs.reader import Reader
from tests.tools.logs.samples import GEN_AI, LANGFUSE, LITELLM, LOGS, PAIR, REQUEST, RESPONSE, otlp
from tests.tools.logs.test_forms import batch, sglang, vllm, vllm_answer, vllm_request


@pytest.fixture
def scopes(tmp_path):
    def scopes(*records, name="log", **options):
        lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
        (tmp_path / name).write_text("\n".join(lines))
        scopes.reader = Reader([tmp_path / name], **options)
        return list(scopes.reader.read(lambda exchange: [exchange.scope]))

    return scopes


PLACES = {
    "beside the request's fields": lambda s: [REQUEST | s | {"response": RESPONSE}],
    "in the request": lambda s: [PAIR | {"request": json.dumps(REQUEST | s)}],
    "in extra_body": lambda s: [PAIR | {"request": REQUEST | {"extra_body": s}}],
    "beside the request": lambda s: [PAIR | s],
    "beside the body": lambda s: [PAIR | {"request": {"body": REQUEST} | s}],
    "in metadata": lambda s: [PAIR | {"metadata": s}],
    "batch": lambda s: [batch("a", "A"), {"custom_id": "a", "body": REQUEST | s}],
    "beside a batch's body": lambda s: [batch("a") | s, batch("a", "A")],
    "LiteLLM": lambda s: [LITELLM | {"model_parameters": s}],
    "LiteLLM's spend log": lambda s: [LITELLM | {"proxy_server_request": json.dumps(REQUEST | s)}],
    "Langfuse": lambda s: [LANGFUSE | {"model_parameters": json.dumps({"extra_body": s})}],
    "Langfuse's metadata": lambda s: [LANGFUSE | {"metadata": json.dumps(s)}],
    "OpenTelemetry": lambda s: [otlp(GEN_AI | {f"gen_ai.request.{k}": v for k, v in s.items()})],
    "SGLang": lambda s: [sglang({"text": "a"} | s, {"text": "b"})],
}


@pytest.mark.parametrize("place", PLACES)
def test_a_scope_is_found_wherever_a_logger_puts_it(scopes, place):
    fields = [{"cache_salt": "a"}, {"extra_key": "a"}, {"lora_path": "a"}, {"cache_salt": ""}]
    fields.append(fields[0] | fields[1])
    found = [scope for each in fields for scope in scopes(*PLACES[place](each))]
    assert (found[0], found[3], len(set(found))) == ("a", "", 5)


def test_no_form_makes_a_scope_up(scopes):
    assert {scope for records, _ in LOGS.values() for scope in scopes(*records)} == {""}


def test_named_fields_and_tables(scopes):
    record = {"call": {"cache_salt": "a", "question": "Lit?"}, "answer": "Yes"}
    assert scopes(record, request_field="call.question", response_field="answer") == ["a"]
    rows = "prompt,completion,Cache Salt", "a,b,NA", "a,b,NULL", "a,b,0"
    assert scopes(*rows, name="a.csv") == ["NA", "", "0"]


def served(name):
    return *vllm_request(name, [1]), *vllm_answer(name, [2])


def body(name, **fields):
    return f"Request {name} JSON body: {json.dumps({'prompt': 'cache_salt'} | fields)}"


def test_vllm_logs_the_salt_with_the_body(scopes):
    lines = body("x"), body("y", cache_salt="a"), body("resp_1", cache_salt="b")
    lines += *served("cmpl-y-0"), *served("cmpl-y-1"), *served("chatcmpl-x"), *served("resp_1")
    assert scopes(*map(vllm, lines)) == ["a", "a", "", "b"]


@pytest.mark.parametrize(
    "lines",
    [
        (body("x", cache_salt="a"), *served("chatcmpl-from-a-header")),
        (body("x", cache_salt="a")[:30], *served("chatcmpl-x")),
        [line.replace("request: None", "request: LoRARequest(id=1)") for line in served("x")],
    ],
)
def test_a_vllm_request_that_may_be_a_tenants_has_a_scope(scopes, lines):
    [scope] = scopes(*map(vllm, lines))
    assert scope


def test_a_vllm_log_without_bodies_says_that_it_shows_no_salts(scopes):
    assert scopes(*map(vllm, served("x"))) == [""]
    assert "taken to have no cache_salt" in scopes.reader.report.notes[0]
