"""Keep SGLang's acceptance rates true when drafts differ in length.

SGLang takes the number of proposed tokens to be steps x (configured width - 1). Our worker reports
each draft's real length, root included, through the engine's own `cap_lens` counters.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec


def populate_spec_info(
    original: Callable[..., None], meta_info: dict[str, Any], **counts: Any
) -> None:
    """Around the function that fills in a response's `meta_info`."""
    original(meta_info, **counts)
    if counts["num_cap_tokens"] and get_spec().speculative_algorithm == "NGRAM":
        proposed = counts["num_cap_tokens"] - counts["verify_ct"]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = counts["num_correct_drafts"] / max(proposed, 1)


def report_decode_stats(
    original: Callable[..., None], reporter: Any, *args: Any, **kwargs: Any
) -> None:
    """Around the scheduler's log line and gauges, which then see the mean width."""
    mean_width = reporter.spec_num_cap_tokens / max(reporter.spec_num_forward_ct, 1)
    with get_spec().override(speculative_num_draft_tokens=mean_width):
        original(reporter, *args, **kwargs)
