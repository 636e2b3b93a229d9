"""Keep GDN's ReplaySSM ring from overflowing when a wide step follows narrow ones."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import max_speculative_num_draft_tokens


def commit_with_room_for_the_widest(original: Callable[..., None], **call: Any) -> None:
    """Around the commit, which folds the ring early enough for steps of `max_spec_len`."""
    original(**call | {"max_spec_len": max_speculative_num_draft_tokens()})
