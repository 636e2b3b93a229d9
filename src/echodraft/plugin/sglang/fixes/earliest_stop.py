"""End a request where it would have ended if its tokens had come one at a time."""

from collections.abc import Callable

from sglang.srt.managers.req import Req


def stop_at_the_earliest(req: Req, accepted: int, check: Callable[[int], None]) -> int:
    """Show SGLang's `check` the last `accepted` tokens one by one. Returns how many are sent.

    In a run of tokens it would take the first kind of stop that it finds, and the first string of
    the list, wherever they stand.
    """
    output, grammar = req.output_ids, req.grammar
    start = len(output) - accepted
    later = output[start + 1 :]
    del output[start + 1 :]
    shown = 0
    while True:
        # The grammar has been through the whole run, and can only have ended at its last token.
        req.grammar = grammar if shown == len(later) else None
        check(min(accepted, 1))
        if req.finished() or shown == len(later):
            break
        output.append(later[shown])
        shown += 1
    req.grammar = grammar
    if shown < len(later):
        # The rest has its KV and its recurrent state, by which SGLang decides what it can cache.
        req.finished_len = len(output)  # type: ignore[assignment]
        output.extend(later[shown:])
    return min(accepted, 1) + shown
