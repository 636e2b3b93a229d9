"""Give a response its true count of draft tokens."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec

from echodraft.plugin.hooks import hook
from echodraft.plugin.sglang.config.algorithms import is_ours


@hook(
    "sglang.srt.speculative.spec_decoding_metrics.populate_spec_info",
    retired_by="counting proposed drafts from cap_lens",
)
def populate_spec_info(
    original: Callable[..., None], meta_info: dict[str, Any], **counts: Any
) -> None:
    """A response's acceptance rate assumes that every step drafts the full width."""
    original(meta_info, **counts)
    if counts["num_cap_tokens"] and is_ours(get_spec().speculative_algorithm):
        proposed = counts["num_cap_tokens"] - counts["verify_ct"]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = counts["num_correct_drafts"] / max(proposed, 1)
