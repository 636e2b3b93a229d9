"""End a request, and stream its text, as if its tokens had come one at a time."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec

from echodraft.plugin.sglang.algorithms import is_ours
from echodraft.plugin.sglang.metrics import count_last_step


def update_finish_state(original: Callable[..., None], req: Any, new_accepted_len: int = 1) -> None:
    """Around SGLang's check, which in a run of tokens takes the first kind of stop that it finds
    and the first string of the list, wherever they stand. It is shown one token after another."""
    if req.finished():
        return
    output, grammar = req.output_ids, req.grammar
    start = len(output) - new_accepted_len
    later = output[start + 1 :]
    del output[start + 1 :]
    shown = 0
    while True:
        # The grammar has been through the whole run, and can only have ended at its last token.
        req.grammar = grammar if shown == len(later) else None
        original(req, min(new_accepted_len, 1))
        if req.finished() or shown == len(later):
            break
        output.append(later[shown])
        shown += 1
    req.grammar = grammar
    if req.finished():
        count_last_step(req, sent=len(output) - start)
    if shown < len(later):
        # The rest has its KV and its recurrent state, by which SGLang decides what it can cache.
        req.finished_len = len(output)
        output.extend(later[shown:])


def commit_finished(original: Callable[..., None], kv: Any, end: int) -> None:
    """Around the call that keeps the KV of a streaming session's turn, which has `end` tokens.

    SGLang keeps as many as have a slot. Under speculation that includes the turn's last token,
    which may have been sampled and never computed. The next turn computes it, as in plain decoding.
    """
    # A recurrent model resumes from a checkpoint of its state, up to which all is computed. And
    # what the prefix cache holds cannot be given up, as when a turn is only a prompt.
    original(kv, end if kv.holds_mamba else max(end - 1, kv.cache_protected_len))


def detokenize_step(original: Callable[..., str], state: Any, **arguments: Any) -> str:
    """Around the detokenizer's step. If two steps in a row end inside a character, it may take
    back its count of the text that it has sent, and then sends that text again."""
    sent = state.sent_offset
    text = original(state, **arguments)
    if state.sent_offset < sent and is_ours(get_spec().speculative_algorithm):
        state.sent_offset = sent
    return text
