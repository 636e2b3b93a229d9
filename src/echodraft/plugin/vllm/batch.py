"""Keep a step's decodes and prefills apart, as the backends expect them.

Stock speculation gets both cases wrong too, but meets the second only at the context limit.
"""

from collections.abc import Callable
from typing import Any


def unpad_first_tokens(original: Callable[..., None], scheduler: Any, scheduled: Any) -> None:
    """Around `Scheduler._update_after_schedule`, before the step is accounted for.

    A request that joins with one token to go is padded with placeholder drafts. If that is its
    first token it runs as a prefill, from whose recurrent state they cannot be rolled back.
    """
    for request in scheduled.scheduled_new_reqs:
        if request.num_computed_tokens == 0:
            padding = len(scheduled.scheduled_spec_decode_tokens.pop(request.req_id, ()))
            scheduled.num_scheduled_tokens[request.req_id] -= padding
            scheduled.total_num_scheduled_tokens -= padding
    original(scheduler, scheduled)


def sort_batch_req_ids(
    original: Callable[..., list[str]],
    tokens: dict[str, int],
    drafts: dict[str, list[int]],
    decode_query_len: int,
) -> list[str]:
    """Around the order of a batch, which puts a prefill chunk of the full width ahead of the
    decodes that have no draft. Backends take all from the first prefill on for prefills."""
    order = original(tokens, drafts, decode_query_len)
    return sorted(order, key=lambda request: 0 if drafts.get(request) else tokens[request])
