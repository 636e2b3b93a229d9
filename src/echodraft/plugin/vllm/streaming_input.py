"""Refuse streaming input where speculation would give it other results than plain decoding.

Between two turns vLLM rewinds its count of computed tokens to where the first turn ended. That is
enough for attention. A recurrent state would have to be taken from the draft position at which the
turn ended, and vLLM resumes from the first position of the last step instead.
"""

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError

from echodraft.plugin.vllm import is_ours


def process_inputs(original: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `InputProcessor.process_inputs`, which makes each turn a resumable request."""
    model = processor.model_config
    is_recurrent = model.is_hybrid or model.is_attention_free
    if kwargs.get("resumable") and is_recurrent and is_ours(processor.vllm_config):
        raise VLLMValidationError(
            "Streaming input is not supported with speculative decoding on a model with recurrent "
            "layers, whose state cannot be rewound to the end of a turn. Send each turn as a "
            "request of its own, or start the engine without --speculative-config."
        )
    return original(processor, *args, **kwargs)
