"""Carry OpenAI's `prediction` from a request to the drafter.

It travels among the request's `custom_params`, which reach every rank and outlive a retraction, and
which neither the model nor the prefix cache reads. Any route may set it there, as text or as ids.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from echodraft.drafting.prediction import MAX_PREDICTION_ROOM, MAX_PREDICTION_TOKENS
from echodraft.plugin.prediction import CHAT_FIELD, KEY, PredictionReader, parameter_in

# The drafter's histories hold int32, and it never drafts an id that is outside the vocabulary.
_IN_THE_SCHEDULER = PredictionReader(tokenizer=None, vocab_size=1 << 31)


def room_for_predictions(context_len: int) -> int:
    """The most that one adds to a request's history."""
    return MAX_PREDICTION_ROOM - max(MAX_PREDICTION_TOKENS - context_len, 0)


def prediction_of(req: Any, context_len: int) -> list[int]:
    """As much of the prediction as the request could write.

    SGLang's Rust and gRPC front ends check none, and the scheduler must not raise. So a request
    whose prediction is anything but token ids is served without it, with the same output.
    """
    given = parameter_in(req.sampling_params.custom_params)
    try:
        return _IN_THE_SCHEDULER.read_parameter(given[:context_len] if type(given) is list else [])
    except ValueError:
        return []


async def take_from_chat(
    original: Callable[..., Awaitable[Any]], serving: Any, request: Any, raw_request: Any
) -> Any:
    """Around the chat route's handler. Its request has no such field, but the body is parsed."""
    field = None if raw_request is None else (await raw_request.json()).get(CHAT_FIELD)
    if field is not None:
        try:
            ids = await asyncio.to_thread(_reader(serving.tokenizer_manager).read_chat_field, field)
        except ValueError as error:
            return serving.create_error_response(str(error))
        if ids:
            request.custom_params = {**(request.custom_params or {}), KEY: ids}
    return await original(serving, request, raw_request)


async def check_before_stream(
    original: Callable[..., Awaitable[Any]], request: Any, raw_request: Any
) -> Any:
    """Around the handler of `/generate`, which sends a stream's status before it checks."""
    if request.stream and _has_prediction(request):
        from sglang.srt.entrypoints import http_server  # which the scheduler has no need of

        try:
            await _tokenize(request, http_server._global_state.tokenizer_manager)
        except ValueError as error:
            return http_server._create_error_response(error)
    return await original(request, raw_request)


def generate_request(
    original: Callable[..., AsyncGenerator[Any, None]],
    manager: Any,
    obj: Any,
    *args: Any,
    **kwargs: Any,
) -> AsyncGenerator[Any, None]:
    """Around the method that every route and `sglang.Engine` call. A `ValueError` refuses the whole
    batch, before any of it is sent to the scheduler."""
    if not _has_prediction(obj):
        return original(manager, obj, *args, **kwargs)

    async def tokenize_first() -> AsyncGenerator[Any, None]:
        await _tokenize(obj, manager)
        async with aclosing(original(manager, obj, *args, **kwargs)) as responses:
            async for response in responses:
                yield response

    return tokenize_first()


def redact(original: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """Around the request log's filter. It expects no user's text in sampling parameters."""
    return "<redacted>" if name == KEY else original(name, value)


def _reader(manager: Any) -> PredictionReader:
    return PredictionReader(manager.tokenizer, manager.model_config.token_id_vocab_size)


def _given_in(params: object) -> Any:
    return parameter_in(params.get("custom_params")) if isinstance(params, dict) else None


def _has_prediction(request: Any) -> bool:
    """A batch has either one set of sampling parameters, or a list of them."""
    params = request.sampling_params
    return any(_given_in(p) is not None for p in (params if isinstance(params, list) else [params]))


async def _tokenize(request: Any, manager: Any) -> None:
    """Replace the request's predictions by checked ids. The caller's own objects do not change."""
    reader, context_len = _reader(manager), manager.model_config.context_len

    def with_ids(params: Any) -> Any:
        if (given := _given_in(params)) is None:
            return params
        ids = reader.read_parameter(given)[:context_len]
        return params | {"custom_params": params["custom_params"] | {KEY: ids}}

    def convert(params: Any) -> Any:
        return list(map(with_ids, params)) if isinstance(params, list) else with_ids(params)

    request.sampling_params = await asyncio.to_thread(convert, request.sampling_params)
