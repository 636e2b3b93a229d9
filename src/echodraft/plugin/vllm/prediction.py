"""Take OpenAI's predicted outputs to the worker, in a request's `SamplingParams.extra_args`.

Every sample of a request has those, also after a preemption. A caller gives a text, token ids or
OpenAI's object, and the worker gets the bytes of int32 ids.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.exceptions import VLLMValidationError

from echodraft.drafting.prediction import MAX_PREDICTION_TOKENS
from echodraft.plugin.prediction import CHAT_FIELD, KEY, PredictionReader, parameter_in
from echodraft.plugin.vllm import is_ours


class _Tokenized(str):
    """A checked prediction. To vLLM's request log, which shows it as JSON and as Python, it is a
    short text."""

    ids: NDArray[np.int32]


def prediction_of(sampling_params: Any) -> NDArray[np.int32] | None:
    """In the worker, which must not raise. A request that came past the Python front end may hold
    anything here, and is served without it, with the same output."""
    packed = _given_in(sampling_params)
    if not isinstance(packed, bytes):
        return None
    count = min(len(packed) // np.int32().itemsize, MAX_PREDICTION_TOKENS)
    return np.frombuffer(packed, np.int32, count) if count else None


async def check_model(original: Callable[..., Awaitable[Any]], serving: Any, request: Any) -> Any:
    """Around the check that every HTTP route makes first. Later, a stream has sent its status."""
    # The routes that only render a prompt have no engine.
    processor = getattr(getattr(serving, "engine_client", None), "input_processor", None)
    if processor is not None and is_ours(processor.vllm_config):
        try:
            await _tokenize_request(request, processor)
        except VLLMValidationError as error:
            return serving.create_error_response(error)
    return await original(serving, request)


async def add_request(
    original: Callable[..., Awaitable[Any]],
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Around `AsyncLLM.add_request`, which processes a rendered prompt on the event loop."""
    if is_ours(engine.vllm_config):
        params = await _with_ids(params, engine.input_processor)
    return await original(engine, request_id, prompt, params, *args, **kwargs)


def process_inputs(
    original: Callable[..., Any],
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Around `InputProcessor.process_inputs`, which every request passes."""
    given = _given_in(params)
    if given is None or not is_ours(processor.vllm_config):
        return original(processor, request_id, prompt, params, *args, **kwargs)
    packed = _tokenize(given, KEY, processor).ids.tobytes()
    request = original(processor, request_id, prompt, params, *args, **kwargs)
    # The copy of the caller's parameters may be shallow.
    request.sampling_params.extra_args = {**request.sampling_params.extra_args, KEY: packed}
    return request


def _given_in(params: Any) -> Any:
    return parameter_in(getattr(params, "extra_args", None))


async def _tokenize_request(request: Any, processor: Any) -> None:
    """Replace the prediction of an HTTP request by its checked ids."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    extra_args = getattr(request, "vllm_xargs", None)
    name, given = KEY, parameter_in(extra_args)
    if isinstance(request, ChatCompletionRequest):
        if (field := getattr(request, CHAT_FIELD, None)) is not None:
            name, given = CHAT_FIELD, field
    elif _given_in(getattr(request, "sampling_params", None)) is not None:  # tokens in, tokens out
        request.sampling_params = await _with_ids(request.sampling_params, processor)
    if given is not None:
        tokenized = await _tokenize_off_the_loop(given, name, processor)
        # A batch of chats has no such field. It parses its extras anew, into plain types.
        is_field = "vllm_xargs" in type(request).model_fields
        value = tokenized if is_field else tokenized.ids.tolist()
        request.vllm_xargs = {**(extra_args or {}), KEY: value}


async def _with_ids(params: Any, processor: Any) -> Any:
    """Sampling parameters whose prediction is checked. The caller's own do not change."""
    given = _given_in(params)
    if given is None or isinstance(given, _Tokenized):
        return params
    tokenized = await _tokenize_off_the_loop(given, KEY, processor)
    params = copy.copy(params)
    params.extra_args = {**params.extra_args, KEY: tokenized}
    return params


async def _tokenize_off_the_loop(given: Any, name: str, processor: Any) -> _Tokenized:
    """On the threads where vLLM tokenizes prompts."""
    loop, executor = asyncio.get_running_loop(), processor.renderer._executor
    return await loop.run_in_executor(executor, _tokenize, given, name, processor)


def _tokenize(given: Any, name: str, processor: Any) -> _Tokenized:
    if isinstance(given, _Tokenized):
        return given
    model = processor.model_config
    limit = min(MAX_PREDICTION_TOKENS, model.max_model_len)
    reader = PredictionReader(processor.tokenizer, model.get_vocab_size(), limit)
    try:
        ids = reader.read_chat_field(given) if name == CHAT_FIELD else reader.read_parameter(given)
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=name) from None
    tokenized = _Tokenized(f"<{len(ids)} predicted tokens>")
    tokenized.ids = np.array(ids, np.int32)
    return tokenized
