"""vLLM's parsers get plain decoding's deltas, however many tokens a step accepts."""

from contextlib import closing

import pytest
from vllm.config import ModelConfig
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from tests.plugin import stream_cases as cases
from tests.rigs import answers, spelling
from tests.rigs.front_end import CHAT, RESPONSES, Script, assemble, request_body
from tests.rigs.reciter import save_reciter
from tests.rigs.responses import events
from tests.rigs.vllm import VLLM, speculate
from tests.rigs.vllm_front_end import VLLMFrontEnd

HARMONY = {"tool_parser": "openai", "reasoning_parser": "openai_gptoss"}
TOKENS = "/inference/v1/generate"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return spelling.save_model_files(tmp_path_factory.mktemp("front-end"))


@pytest.fixture(scope="module")
def front_end(files):
    with closing(VLLMFrontEnd(files)) as front_end:
        yield front_end


@pytest.fixture(scope="module")
def ergo_front_end(files):
    spelling.save_ergo_tokenizer(files)
    with closing(VLLMFrontEnd(files, "--tokenizer-mode", "ergo")) as front_end:
        yield front_end


@pytest.fixture
def front_end_for_name(request, monkeypatch, name):
    if name.startswith("cohere"):
        pytest.importorskip("cohere_melody", reason="vLLM cannot load this parser without it")
        monkeypatch.setattr(ModelConfig, "architecture", "Cohere2ForCausalLM")
    return request.getfixturevalue("ergo_front_end" if name == "ergo" else "front_end")


def registered(manager):
    return [name for name in manager.list_registered() if name not in HARMONY.values()]


@pytest.mark.parametrize("name", registered(ToolParserManager))
def test_every_tool_parser(front_end_for_name, name):
    front_end_for_name.configure(tool_parser=name)
    # Phi-4's parser streams nothing at all, in plain decoding too.
    cases.check_tool_parser(front_end_for_name, name, finds_calls=name != "phi4_mini_json")


@pytest.mark.parametrize("name", registered(ReasoningParserManager))
def test_every_reasoning_parser(front_end_for_name, name):
    front_end_for_name.configure(reasoning_parser=name)
    cases.check_reasoning_parser(front_end_for_name, name)


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_harmony(front_end, route):
    front_end.configure(**HARMONY, model_type="gpt_oss")
    cases.check_harmony(front_end, route)


class TestStreams(cases.StreamCases):
    NAMED_CALL = answers.NAMED
    KEEP_STOP = {"include_stop_str_in_output": True}  # noqa: RUF012


def test_a_request_with_a_stream_interval_of_its_own(front_end):
    front_end.configure(**cases.PARSERS)
    chunks = cases.streamed(front_end, cases.WHOLE, stream_interval=5, return_token_ids=True)
    lengths = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks[1:-1]]
    assert lengths == [1] + [5] * (len(lengths) - 1)


@pytest.mark.parametrize("mode", ["tokens", "derender"])
def test_the_route_of_disaggregated_serving(front_end, mode):
    front_end.configure(**cases.PARSERS)
    context = {"tools": request_body(CHAT)["tools"], "tool_choice": "auto"}
    fields = {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 999, "logprobs": 1}}
    chunks = cases.streamed(
        front_end, cases.WHOLE, TOKENS, output_mode=mode, parse_context=context, **fields
    )
    assert {len(chunk["choices"][0]["token_ids"]) for chunk in chunks} == {1}


def test_stock_vllm_loses_a_call_that_comes_in_one_delta(front_end):
    """Once this fails for every parser, the hooks can go."""
    front_end.configure(tool_parser="deepseek_v3")
    token_ids = spelling.encode(front_end.tokenizer, answers.tool_answers("deepseek_v3")[1])
    script = Script(token_ids, seed=1, lags=True)
    stock, ours = (
        assemble(front_end.stream(CHAT, request_body(CHAT), script, ours=ours))
        for ours in (False, True)
    )
    assert (stock.calls, stock.finish_reason) == ({}, "stop")
    assert ours.has_call(*answers.CALLS[0])


@pytest.mark.slow
def test_each_api_server_streams_a_call_that_is_drafted_from_the_prompt(tmp_path):
    tag = "<\N{FULLWIDTH VERTICAL LINE}tool▁{}\N{FULLWIDTH VERTICAL LINE}>".format
    pieces = [
        *(tag("calls▁begin"), tag("call▁begin"), "function", tag("sep"), "get_time", "\n```json\n"),
        *('{"', "city", '":', ' "', "Oslo", '"}', "\n```", tag("call▁end"), tag("calls▁end")),
    ]
    options = ("--enable-auto-tool-choice", "--tool-call-parser", "deepseek_v3")
    messages = [{"role": "user", "content": "".join(pieces)}]
    with VLLM(
        *(*options, "--api-server-count", "2", *speculate()),
        model=save_reciter(tmp_path, pieces),
        env={"ECHODRAFT_TOKEN_COST": "0.001"},
    ) as server:
        # The kernel deals the connections out to the two servers at random.
        for _ in range(12):
            answer = assemble(events(server, request_body(CHAT, messages=messages, temperature=0)))
            assert answer.calls == {0: ("get_time", '{"city": "Oslo"}')}
            assert answer.finish_reason == "tool_calls"
        assert server.counters()["spec_decode_num_accepted_tokens"] > 12 * len(pieces) / 2
