"""The hooks that check what a request brings, and carry it to the worker."""

from echodraft.plugin.hooks import Hook

_OURS = "echodraft.plugin.vllm"

# Applied as the arguments are read, which a front end always does itself.
CHAT_HOOKS = (
    Hook(
        target="vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat"
        ".render_chat_request",
        replacement=f"{_OURS}.prediction:render_chat_request",
        reason="the chat route drops OpenAI's prediction field",
        flag="ECHODRAFT",
        retired_by="the prediction as a field of SamplingParams",
    ),
)

# Applied in every process.
REQUEST_HOOKS = (
    Hook(
        target="vllm.v1.engine.input_processor.InputProcessor.process_inputs",
        replacement=f"{_OURS}.prediction:process_inputs",
        reason="a speculator can neither check nor tokenize what a request brings for it",
        flag="ECHODRAFT",
        retired_by="the prediction as a field of SamplingParams",
    ),
)
