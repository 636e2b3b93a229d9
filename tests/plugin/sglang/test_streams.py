"""SGLang's parsers get plain decoding's deltas, however many tokens a step accepts."""

from contextlib import closing

import pytest
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.tokenizer.ergo_tokenizer import ErgoTokenizer

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang import selection
from echodraft.plugin.sglang.config import rust_front_end
from echodraft.plugin.streams import Replay
from tests.plugin import stream_cases as cases
from tests.rigs import answers, spelling
from tests.rigs.front_end import CHAT, RESPONSES, Script, assemble, request_body
from tests.rigs.reciter import save_reciter
from tests.rigs.responses import events
from tests.rigs.sglang import NGRAM, SGLang
from tests.rigs.sglang_front_end import SGLangFrontEnd


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    files = spelling.save_model_files(tmp_path_factory.mktemp("front-end"))
    with closing(SGLangFrontEnd(files)) as front_end:
        yield front_end


@pytest.fixture(autouse=True)
def _needs_the_responses_route(request):
    parameters = getattr(request.node, "callspec", None)
    if parameters and parameters.params.get("route") == RESPONSES:
        pytest.importorskip("openai_harmony", reason="SGLang has no Responses route without it")


@pytest.fixture(params=["cumulative", "incremental"])
def _either_streaming(request, front_end, monkeypatch):
    monkeypatch.setattr(front_end, "is_incremental", request.param == "incremental")


@pytest.fixture(scope="module")
def ergo(tmp_path_factory):
    """Ergo's two parsers come together with its architecture, and read token ids."""
    folder = spelling.save_ergo_tokenizer(tmp_path_factory.mktemp("ergo"))
    tokenizer = ErgoTokenizer(f"{folder}/tokenizer.model")
    parsers = {"tool_parser": "ergo", "reasoning_parser": "ergo"}
    return parsers | {"architecture": "ErgoForCausalLM", "tokenizer": tokenizer}


@pytest.mark.parametrize("name", FunctionCallParser.ToolCallParserEnum)
def test_every_tool_parser(front_end, ergo, name):
    front_end.configure(**ergo if name == "ergo" else {"tool_parser": name})
    cases.check_tool_parser(front_end, name)


@pytest.mark.parametrize("name", ReasoningParser.DetectorMap)
def test_every_reasoning_parser(front_end, ergo, name):
    front_end.configure(**ergo if name == "ergo" else {"reasoning_parser": name})
    cases.check_reasoning_parser(front_end, name)


@pytest.mark.usefixtures("_either_streaming")
@pytest.mark.parametrize("route", [RESPONSES])
def test_harmony(front_end, route):
    front_end.configure(model_type="gpt_oss")
    cases.check_harmony(front_end, route)


@pytest.mark.usefixtures("_either_streaming")
class TestStreams(cases.StreamCases):
    NAMED_CALL = answers.REQUIRED
    KEEP_STOP = {"no_stop_trim": True}  # noqa: RUF012


@pytest.mark.usefixtures("_either_streaming")
@pytest.mark.parametrize("lags", [False, True])
def test_an_aborted_stream_has_each_token_once(front_end, lags):
    front_end.configure(**cases.PARSERS)
    token_ids = spelling.encode(front_end.tokenizer, answers.reasoning_answer("qwen3"))[:-1]
    script = Script(token_ids, seed=1, lags=lags, is_aborted=True)
    answer = assemble(front_end.stream(CHAT, request_body(CHAT, tools=None), script, ours=True))
    assert (answer.content.strip(), answer.finish_reason) == (answers.SENTENCE, "abort")


def test_a_stop_string_that_is_spelled_out_is_held_back_beside_a_stop_pattern(front_end):
    front_end.configure(**cases.PARSERS)
    stop, before = answers.SENTENCE, spelling.encode(front_end.tokenizer, "<think>a</think>b")
    letters = [token for each in stop for token in spelling.encode(front_end.tokenizer, each)]
    assert len(letters) > len(spelling.encode(front_end.tokenizer, stop)) + 2
    body = request_body(CHAT, tools=None, stop=[stop], stop_regex=["never+"])
    chunks = front_end.stream(CHAT, body, Script(before + letters, seed=1), ours=True)
    assert assemble(chunks).content == "b"


def test_a_chat_with_no_tools_is_left_alone(front_end, monkeypatch):
    monkeypatch.delattr(Replay, "split")
    front_end.configure(tool_parser="qwen")
    script = Script(spelling.encode(front_end.tokenizer, answers.SENTENCE), seed=1)
    chunks = front_end.stream(CHAT, request_body(CHAT, tools=None), script, ours=True)
    assert assemble(chunks).content == answers.SENTENCE


def test_stock_sglang_loses_a_sentence_that_comes_with_a_call(front_end):
    """Once this fails for every parser, the hooks can go."""
    front_end.configure(tool_parser="qwen")
    token_ids = spelling.encode(front_end.tokenizer, answers.tool_answers("qwen")[0])
    script = Script(token_ids, seed=1, lags=True)
    stock, ours = (
        assemble(front_end.stream(CHAT, request_body(CHAT), script, ours=ours))
        for ours in (False, True)
    )
    assert answers.SENTENCE not in stock.content
    assert ours.content == answers.SENTENCE


@pytest.mark.parametrize("parser", rust_front_end.NEED_SINGLE_TOKENS)
def test_a_rust_parser_that_needs_single_tokens_is_refused(front_end, monkeypatch, parser):
    def start(tool_parser, ours=True):
        front_end.configure(tool_parser=tool_parser)
        front_end.speculate(ours)
        selection.publish(lambda **_: None, role="tokenizer")

    start(parser)
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    start("qwen")
    start(parser, ours=False)
    with pytest.raises(StartupError, match=f"parser {parser}: .* Unset SGLANG_RUST_SERVER"):
        start(parser)


@pytest.mark.slow
def test_a_server_streams_a_drafted_sentence_and_call(tmp_path):
    sentence = ["Let", " me", " look", " that", " up."]
    call = ['\n{"name":', ' "get_time",', ' "arguments":', ' {"city":', ' "Oslo"', "}}"]
    pieces = [*sentence, "<tool_call>", *call, "\n</tool_call>"]
    messages = [{"role": "user", "content": "".join(pieces)}]
    body = request_body(CHAT, messages=messages, temperature=0)
    with SGLang(
        *(*NGRAM, "--tool-call-parser", "qwen"),
        model=save_reciter(tmp_path, pieces),
        env={"ECHODRAFT_TOKEN_COST": "0.001"},
    ) as server:
        answer = assemble(events(server, body))
        steps = server.generate(f"> {''.join(pieces)}> ", 99)["meta_info"]["spec_verify_ct"]
    assert answer.content == "".join(sentence)
    assert answer.calls == {0: ("get_time", '{"city": "Oslo"}')}
    assert steps < len(pieces) / 3
