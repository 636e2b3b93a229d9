"""Stream each piece of text once."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.incremental_detokenize import DetokenizeState
from sglang.srt.runtime_context import get_spec

from echodraft.plugin.hooks import Patch, hook
from echodraft.plugin.sglang.config.algorithms import is_ours

PATCH = Patch(
    "sglang/streamed-text-twice", "sglang.srt.managers.incremental_detokenize", adds="max(pending, "
)


@hook(
    "sglang.srt.managers.incremental_detokenize.DetokenizeState.step",
    retired_by="never lowering the count of text sent",
    patch=PATCH,
)
def detokenize_step(original: Callable[..., str], state: DetokenizeState, **arguments: Any) -> str:
    """If two steps in a row end inside a character, the detokenizer may lower its count of the text
    that it has sent, and then sends that text again.
    """
    sent = state.sent_offset
    text = original(state, **arguments)
    if state.sent_offset < sent and is_ours(get_spec().speculative_algorithm):
        state.sent_offset = sent
    return text
