"""No request can stop or stall the server, whichever front end it came through."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.v1.worker.gpu.states import RequestState

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.prediction import MAX_PREDICTION_TOKENS
from echodraft.flags import Flags
from echodraft.plugin.prediction import KEY
from echodraft.plugin.vllm.frontend import inputs, routes
from echodraft.plugin.vllm.wire import Settings, prediction_of
from echodraft.plugin.vllm.worker.drafter import RunnerDrafter
from tests.rigs.request_fuzz import Route, fuzz, openai_routes
from tests.rigs.vllm import MODEL_NAME

COMMON = {"model": MODEL_NAME, "temperature": 0}
CHATS = [[{"role": "user", "content": text}] for text in ("Count.", "Go on.")]


def as_parameter(value):
    return {"vllm_xargs": {KEY: value}}


ROUTES = [
    *openai_routes(COMMON, "vllm_xargs"),
    Route("/v1/responses", COMMON | {"input": "Count.", "max_output_tokens": 3}, as_parameter),
    Route(
        "/v1/chat/completions/batch",
        COMMON | {"messages": CHATS, "max_tokens": 3},
        as_parameter,
        streams=False,
    ),
]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.path} {route.field}")
def test_any_prediction_gets_plain_decodings_text_or_a_400(tiny_server, tiny_plain, route):
    fuzz(tiny_server, tiny_plain, route, count=20)


@pytest.fixture
def engine():
    """An engine as the hooks see it. `threads` has the thread of each call of its tokenizer."""
    threads = []

    def encode(text, add_special_tokens):
        threads.append(threading.current_thread())
        return [*text.encode()]

    config = SimpleNamespace(speculative_config=SimpleNamespace())
    Settings(Flags(), has_hooks=True).attach_to(config.speculative_config)
    with ThreadPoolExecutor(1) as executor:
        processor = SimpleNamespace(
            vllm_config=config,
            model_config=SimpleNamespace(max_model_len=64, get_vocab_size=lambda: 256),
            tokenizer=SimpleNamespace(encode=encode),
            renderer=SimpleNamespace(_executor=executor),
        )
        yield SimpleNamespace(vllm_config=config, input_processor=processor, threads=threads)


def ids_in_the_worker(engine, params):
    def make_request(_processor, _request_id, _prompt, params):
        return SimpleNamespace(sampling_params=params.clone())

    request = inputs.process_inputs(make_request, engine.input_processor, "id", {}, params)
    return prediction_of(request.sampling_params).tolist()


def assert_tokenized_once_off_the_event_loop(engine, params):
    assert ids_in_the_worker(engine, params) == ids_in_the_worker(engine, params) == [*b"abc"]
    assert len(engine.threads) == 1
    assert engine.threads[0] is not threading.current_thread()


def check(engine, request):
    """Returns the error with which a route refuses the request, if any."""

    async def model_exists(*_):
        return None

    serving = SimpleNamespace(engine_client=engine, create_error_response=lambda error: error)
    return asyncio.run(routes.check_model(model_exists, serving, request))


def test_the_route_for_tokens_checks_a_prediction_before_its_stream(engine):
    def request(value):
        return GenerateRequest(token_ids=[1], sampling_params={"extra_args": {KEY: value}})

    assert "vocabulary" in str(check(engine, request([5, 2**63])))
    good = request("abc")
    assert check(engine, good) is None
    assert_tokenized_once_off_the_event_loop(engine, good.sampling_params)


def test_each_chat_of_a_batch_has_the_prediction(engine):
    batch = BatchChatCompletionRequest(messages=CHATS, **as_parameter("abc"))
    assert check(engine, batch) is None
    chat = batch.to_chat_completion_request(CHATS[0])
    assert_tokenized_once_off_the_event_loop(engine, chat.to_sampling_params(3, {}))


def test_the_async_engine_tokenizes_off_its_event_loop(engine):
    async def add_request(_engine, _request_id, _prompt, params):
        return params

    given = SamplingParams(extra_args={KEY: "abc"})
    added = asyncio.run(routes.add_request(add_request, engine, "id", {}, given))
    assert_tokenized_once_off_the_event_loop(engine, added)
    assert given.extra_args == {KEY: "abc"}


@pytest.mark.parametrize(
    ("extra_args", "tokens"),
    [
        *(({KEY: value}, 0) for value in ("text", [5, 2**63], 7, None, b"", b"abc")),
        *((value, 0) for value in (None, "text", [KEY])),
        ({KEY: bytes(9)}, 2),
        ({KEY: np.arange(10**5, dtype=np.int32).tobytes()}, MAX_PREDICTION_TOKENS),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_the_worker_reads_what_no_front_end_checked(extra_args, tokens):
    ids = prediction_of(SimpleNamespace(extra_args=extra_args))
    assert (0 if ids is None else len(ids)) == tokens


def test_the_triton_drafter_takes_an_unchecked_prediction_that_is_longer_than_the_context():
    states = RequestState(2, 64, 64, 4, 256, torch.device("cpu"), 1, True)
    config = ServerConfig(max_draft_tokens=4, memory_mb=1)
    drafter = RunnerDrafter("triton", config, states, None, joint=False)
    params = SimpleNamespace(extra_args={KEY: np.ones(1000, np.int32).tobytes()})
    drafter.start(0, SimpleNamespace(prefill_token_ids=[1, 2, 3], sampling_params=params), "")
    assert 64 < drafter._copy.inserted[0] < 1000
