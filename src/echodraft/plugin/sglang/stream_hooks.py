"""The hooks that make a streamed response plain decoding's."""

from importlib.util import find_spec

from echodraft.plugin.hooks import Hook

_ROUTES = {"serving_chat.OpenAIServingChat._generate_chat_stream": "stream_chat"}
# Without that package SGLang cannot import its Responses route, and serves the other routes.
if find_spec("openai_harmony"):
    _ROUTES["serving_responses.OpenAIServingResponses.create_responses"] = "serve_responses"

# Applied in a process that takes requests.
STREAM_HOOKS = tuple(
    Hook(
        target=f"sglang.srt.entrypoints.openai.{target}",
        replacement=f"echodraft.plugin.sglang.streams:{replacement}",
        reason="tool and reasoning parsers lose text and calls when a delta has several tokens",
        flag="ECHODRAFT_DRAFTER",
        retired_by="handing the parsers one token at a time",
    )
    for target, replacement in _ROUTES.items()
)
