"""Keep the drafter's copy of each running request in step with the scheduler's."""

import json
from dataclasses import dataclass
from typing import Any

from echodraft.drafting.backend import TokenBackend


def scope_of(req: Any) -> str:
    """Requests that may not share a prefix cache may not share drafts either."""
    # `cache_salt` itself is rewritten for multimodal requests.
    return json.dumps([req._user_cache_salt, req.extra_key, req.lora_id])


def _unprocessed_tokens(batch: Any) -> list[list[int]]:
    """For each request, what the last step committed that is not yet in its `output_ids`.

    With overlap scheduling, a step's result is processed only after the next has been launched.
    """
    # This launch is counted among the steps in flight.
    lagging = [req.inflight_steps > 1 for req in batch.reqs]
    if not any(lagging):
        return [[] for _ in lagging]
    relayed = batch.spec_info
    rows = relayed.accept_tokens.view(len(lagging), -1).tolist()
    counts = relayed.accept_lens.tolist()
    return [row[: count * lags] for row, count, lags in zip(rows, counts, lagging, strict=True)]


@dataclass
class _History:
    req: Any
    retractions: int
    output_length: int  # how much of the output the drafter has


@dataclass
class BatchState:
    """Where the requests of a decode batch stand."""

    last_tokens: list[int]
    remaining_tokens: list[int]  # the draft tokens that `max_new_tokens` still allows
    continues: bool  # whether any request was in the previous decode batch too


class Histories:
    """A request joins at its first decode step, so nothing is added to its TTFT.

    That one rule also covers chunked prefill, retraction and disaggregated decode.
    """

    def __init__(self, drafter: TokenBackend) -> None:
        self._drafter = drafter
        self._histories: dict[str, _History] = {}

    def update(self, batch: Any) -> BatchState:
        """Give the drafter every token that the batch's requests have committed."""
        state = BatchState([], [], continues=False)
        for req, unprocessed in zip(batch.reqs, _unprocessed_tokens(batch), strict=True):
            history = self._histories.get(req.rid)
            if history and history.req is req and history.retractions == req.retraction_count:
                state.continues = True
            else:
                history = self._start(req)
            processed = len(req.output_ids)
            known = history.output_length
            fresh = [*req.output_ids[known:], *unprocessed[max(known - processed, 0) :]]
            self._drafter.extend(req.rid, fresh)
            history.output_length += len(fresh)
            state.last_tokens.append((unprocessed or req.output_ids or req.origin_input_ids)[-1])
            state.remaining_tokens.append(
                req.sampling_params.max_new_tokens - history.output_length - 1
            )

        if len(self._histories) > len(batch.reqs):
            # Aborted and retracted requests leave without notice.
            for rid in sorted(self._histories.keys() - {req.rid for req in batch.reqs}):
                if not self._histories[rid].req.inflight_steps:
                    self.finish(rid)
        return state

    def finish(self, rid: str) -> None:
        """Let a request go, if it is known. Its last tokens still enter the memory."""
        history = self._histories.pop(rid, None)
        if history is not None:
            rest = history.req.output_ids_through_stop[history.output_length :]
            self._drafter.extend(rid, list(rest))
            self._drafter.finish(rid)

    def clear(self) -> None:
        for rid in list(self._histories):
            self.finish(rid)

    def _start(self, req: Any) -> _History:
        self.finish(req.rid)
        # What a retracted request generated is in the memory already.
        resumed = req.output_ids if req.retraction_count else req.output_ids[:0]
        prompt = req.origin_input_ids_unpadded
        self._drafter.start(req.rid, [*prompt, *resumed] if resumed else prompt, scope_of(req))
        history = self._histories[req.rid] = _History(req, req.retraction_count, len(resumed))
        return history
