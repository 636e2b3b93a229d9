"""Replay the parsed streams of SGLang's Responses route."""

from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints.openai.protocol import ResponsesRequest
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses

from echodraft.plugin.hooks import hook
from echodraft.plugin.sglang.features.streams import replaying


@hook(
    "sglang.srt.entrypoints.openai.serving_responses.OpenAIServingResponses.create_responses",
    flag="ECHODRAFT_DRAFTER",
    retired_by="handing the parsers one token at a time",
)
def serve_responses(
    original: Callable[..., object],
    handler: OpenAIServingResponses,
    request: ResponsesRequest,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Tool and reasoning parsers lose text and calls when a delta has several tokens.

    This route parses a call that is required even with no tool parser.
    """
    is_parsed = (
        handler.reasoning_parser
        or handler.tool_call_parser
        or handler.encoding_adapter
        or handler.use_harmony
        or request.tool_choice not in ("auto", "none")
    )
    return original(replaying(handler, bool(is_parsed)), request, *args, **kwargs)
