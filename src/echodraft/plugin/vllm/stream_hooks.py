"""The hooks that make a streamed response plain decoding's."""

from echodraft.plugin.hooks import Hook

# Applied in a process that takes requests.
STREAM_HOOKS = tuple(
    Hook(
        target=f"vllm.entrypoints.{target}",
        replacement=f"echodraft.plugin.vllm.streams:{replacement}",
        reason="tool and reasoning parsers lose text and calls when a delta has several tokens",
        flag="ECHODRAFT",
        retired_by="handing the parsers one token at a time",
    )
    for target, replacement in (
        ("openai.chat_completion.serving.OpenAIServingChat._create_chat_completion", "serve_chat"),
        (
            "openai.responses.serving.OpenAIServingResponses._generate_with_builtin_tools",
            "serve_responses",
        ),
        ("scale_out.token_in_token_out.serving.ServingTokens.serve_tokens", "serve_tokens"),
    )
)
