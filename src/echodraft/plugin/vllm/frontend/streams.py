"""Replay the streams that vLLM's parsers read, as `echodraft.plugin.streams` describes."""

import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from echodraft.plugin.hooks import hook
from echodraft.plugin.streams import Delta, Replay, rerouted
from echodraft.plugin.vllm.wire import is_ours

_Outputs = AsyncGenerator[RequestOutput, None]


@hook(
    "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat._create_chat_completion",
    retired_by="handing the parsers one token at a time",
)
def serve_chat(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    """Tool and reasoning parsers lose text and calls when a delta of a chat has several tokens.

    Anthropic's and Cohere's routes call this one too.
    """
    return original(_replaying(handler, handler.parser_cls is not None), *args, **kwargs)


@hook(
    "vllm.entrypoints.openai.responses.serving.OpenAIServingResponses._generate_with_builtin_tools",
    retired_by="handing the parsers one token at a time",
)
def serve_responses(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    """The parsers of the Responses API lose text and calls when a delta has several tokens."""
    is_parsed = handler.parser is not None or handler.use_harmony
    return original(_replaying(handler, is_parsed), *args, **kwargs)


@hook(
    "vllm.entrypoints.scale_out.token_in_token_out.serving.ServingTokens.serve_tokens",
    retired_by="handing the parsers one token at a time",
)
def serve_tokens(
    original: Callable[..., Any], handler: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """In disaggregated serving, the derender server hands each chunk of tokens to a parser as it
    is, and parsers lose text and calls when a chunk has several tokens."""
    return original(_replaying(handler, request.output_mode != "text"), request, *args, **kwargs)


def _replaying(handler: Any, is_parsed: bool) -> Any:
    engine = handler.engine_client
    if not (is_parsed and is_ours(engine.vllm_config)):
        return handler
    return rerouted(handler, "engine_client", generate=partial(_generate, engine))


def _generate(
    engine: EngineClient, prompt: Any, params: SamplingParams, *args: Any, **kwargs: Any
) -> _Outputs:
    outputs = engine.generate(prompt, params, *args, **kwargs)
    is_stream = params.output_kind == RequestOutputKind.DELTA
    return _replay(outputs, engine, params) if is_stream else outputs


async def _replay(outputs: _Outputs, engine: EngineClient, params: SamplingParams) -> _Outputs:
    choices: dict[int, _Choice] = {}
    async with aclosing(outputs):
        async for output in outputs:
            # An output may end several choices, and only the last delta of all ends the request.
            ending = sum(completion.finished() for completion in output.outputs)
            for completion in output.outputs:
                if completion.index not in choices:
                    choices[completion.index] = _Choice(engine, params, output)
                finish = completion if completion.finished() else None
                choice, per_token = choices[completion.index], _per_token(completion)
                async for delta in choice.split(completion.token_ids, per_token, finish):
                    ending -= delta.is_last
                    piece = copy.copy(output)
                    piece.outputs = [_completion_of(delta, completion)]
                    piece.finished = output.finished and not ending
                    yield piece


def _per_token(completion: CompletionOutput) -> dict[str, Any]:
    mask = completion.sampling_mask
    fields = {"logprobs": completion.logprobs, "sampling_mask": mask and mask.token_ids}
    return {name: entries for name, entries in fields.items() if entries is not None}


def _completion_of(delta: Delta, completion: CompletionOutput) -> CompletionOutput:
    """The last delta keeps all that vLLM reports at the end of a choice."""
    mask = delta.per_token.get("sampling_mask")
    make = partial(replace, completion) if delta.is_last else CompletionOutput
    return make(
        index=completion.index,
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=delta.per_token.get("logprobs"),
        # No route streams this sum, so it may run ahead until the last delta.
        cumulative_logprob=completion.cumulative_logprob,
        sampling_mask=SamplingMask(mask) if mask else None,
    )


class _Choice(Replay):
    def __init__(
        self, engine: EngineClient, params: SamplingParams, first_output: RequestOutput
    ) -> None:
        interval = engine.vllm_config.scheduler_config.stream_interval
        super().__init__(max(interval, params.stream_interval or 1))
        request: Any = SimpleNamespace(
            request_id=first_output.request_id,
            prompt_token_ids=first_output.prompt_token_ids,
            prompt_embeds=None,
            sampling_params=params,
        )
        tokenizer = engine.renderer.tokenizer if params.detokenize else None
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)

    def detokenize(self, token_ids: list[int], finish: CompletionOutput | None) -> str:
        # A stop token has no text, but the token that completes a stop string has.
        ends_on_stop_token = (
            finish is not None
            and finish.finish_reason == "stop"
            and not isinstance(finish.stop_reason, str)
        )
        self._detokenizer.update(token_ids, ends_on_stop_token)
        return self._detokenizer.get_next_output_text(finish is not None, delta=True)
