"""Keep the tokens that a stop cut off out of vLLM's acceptance counters, and so out of ours.

A step that sends n tokens counts n - 1 as accepted, so steps and accepted tokens add up to the
output. The scheduler finds stop tokens and the length limit, and the front end stop strings.
"""

from collections import Counter

from vllm.v1.metrics.stats import SchedulerStats


def unsent_positions(sampled: int, sent: int) -> range:
    """The draft positions that count as accepted, though their tokens were not sent."""
    return range(max(sent - 1, 0), sampled - 1)


def deduct(stats: SchedulerStats | None, unsent: Counter[int]) -> None:
    """Take what it can of `unsent`, a count for each draft position, off a step's statistics."""
    if stats is None or (drafts := stats.spec_decoding_stats) is None:
        return
    for position in unsent:
        count = min(unsent[position], drafts.num_accepted_tokens_per_pos[position])
        drafts.num_accepted_tokens_per_pos[position] -= count
        drafts.num_accepted_tokens -= count
        unsent[position] -= count
