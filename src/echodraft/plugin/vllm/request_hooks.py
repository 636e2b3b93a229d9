"""The hooks that check what a request brings, and carry it to the worker."""

from echodraft.plugin.hooks import Hook

_OURS = "echodraft.plugin.vllm"
_PROCESS_INPUTS = "vllm.v1.engine.input_processor.InputProcessor.process_inputs"

# Applied as the arguments are read, which a front end always does itself.
CHAT_HOOKS = (
    Hook(
        target="vllm.entrypoints.serve.engine.serving.BaseServing._check_model",
        replacement=f"{_OURS}.prediction:check_model",
        reason="the chat route drops OpenAI's prediction field, "
        "and a stream sends its status before the engine checks the request",
        flag="ECHODRAFT",
        retired_by="the prediction as a field of SamplingParams",
    ),
    Hook(
        target="vllm.v1.engine.async_llm.AsyncLLM.add_request",
        replacement=f"{_OURS}.prediction:add_request",
        reason="the prediction of a rendered prompt would be tokenized on the event loop",
        flag="ECHODRAFT",
        retired_by="the prediction as a field of SamplingParams",
    ),
)

# Applied in every process.
REQUEST_HOOKS = (
    Hook(
        target=_PROCESS_INPUTS,
        replacement=f"{_OURS}.prediction:process_inputs",
        reason="a speculator can neither check nor tokenize what a request brings for it",
        flag="ECHODRAFT",
        retired_by="the prediction as a field of SamplingParams",
    ),
    Hook(
        target=_PROCESS_INPUTS,
        replacement=f"{_OURS}.streaming_input:process_inputs",
        reason="between the turns of streaming input, a recurrent state is not rewound",
        flag="ECHODRAFT",
        retired_by="resuming a turn from the recurrent state of its last kept token",
    ),
)
