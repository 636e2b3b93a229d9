"""The drafter's kernels return and learn exactly what the host backend does.

Only a real GPU can show a race between a program's warps, so the batches are large and long.
"""

from functools import partial
from itertools import count

import numpy as np

from benchmarks.gpu_check.texts import SERVER_DRAFT_TOKENS, hard_histories, make_text
from echodraft.drafting.preload import Preload
from echodraft.drafting.tokens import common_length
from tests.rigs.twins import HistoryTwins, Twins, assert_same_learning


def plan(options):
    depth, requests, steps = (2, 2, 3) if options.toy else (SERVER_DRAFT_TOKENS, 48, 100)
    # Each set of settings compiles every kernel again, so there are only two.
    roomy = partial(Twins, max_draft_tokens=depth, token_cost=0.02)
    preload = Preload.of([([1], make_text(np.random.default_rng(1), 2000))], 2000)
    crowded = partial(roomy, preload, memory_mb=0.002)
    histories = list(hard_histories())[-1 if options.toy else 0 :]

    def after_long():
        twins = roomy()
        twins.set_counter("tokens", (1 << 40) - requests * steps // 2)
        return twins

    serving = {"new": roomy, "long-running": after_long, "preloaded and crowded": crowded}
    # This one is what a server runs, so it is the last that a lack of time may drop.
    engine = partial(as_an_engine, options.device, depth, requests, steps)
    cases = [({"server": "graphs and a side stream"}, engine)]
    cases += [({"history": name}, partial(scan, roomy, history)) for name, history in histories]
    cases += [
        ({"server": name}, partial(serve, make, requests, steps)) for name, make in serving.items()
    ]
    return {"max_draft_tokens": depth, "requests": requests, "steps": steps}, cases


def scan(make_twins, history):
    twins = make_twins()
    twins.start(0, history)
    [draft] = twins.propose([0], token_cost=0)
    assert draft.tokens, "nothing was drafted"
    return {"drafted": len(draft.tokens)}


def serve(make_twins, requests, steps):
    """Requests of three scopes come and go, and commit their accepted drafts and one token more."""
    twins, rng, ids = make_twins(), np.random.default_rng(0), count()
    outputs, drafted, accepted = {}, 0, 0
    for step in range(steps):
        while len(outputs) < requests:
            request_id, text = next(ids), make_text(rng, rng.integers(400, 6000)).tolist()
            text[-90], text[-30] = -1, 1 << 30  # ids that are never drafted
            start = (len(text) - 200) // 96 * 96 - 24  # inside a copy
            twins.start(request_id, text[:start], f"scope {request_id % 3}")
            outputs[request_id] = text[start:]
        for request_id, draft in zip([*outputs], twins.propose([*outputs]), strict=True):
            rest = outputs[request_id]
            agreed = common_length(draft.tokens, rest)
            drafted, accepted = drafted + len(draft.tokens), accepted + agreed
            # A long commit enters the memory in several rounds.
            committed = 70 if (step + request_id) % 19 == 2 else agreed + 1
            twins.extend(request_id, rest[:committed])
            del rest[:committed]
            if not rest:
                twins.finish(request_id)
                del outputs[request_id]
    twins.propose([])  # compares what the last commits taught
    assert accepted, "no draft was accepted"
    return {"drafted": drafted, "accepted": accepted}


def as_an_engine(device, depth, requests, steps):
    """Batches of any size replay graphs, and their history is wiped while the backend learns."""
    rng, length = np.random.default_rng(0), 2560
    twins = HistoryTwins(requests, length, depth, memory_mb=0.25, device=device)
    twins.triton.capture()
    outputs, drafted = {}, 0
    for _ in range(steps):
        new = {}
        for row in rng.permutation(requests)[: rng.integers(requests) + 1].tolist():
            if not outputs.get(row):
                text = make_text(rng, rng.integers(400, length)).tolist()
                twins.start(row, text[:-60])
                outputs[row] = text[-60:]
            size = rng.integers(depth + 1) + 1
            new[row], outputs[row] = outputs[row][:size], outputs[row][size:]
        drafts = twins.step(new, token_cost=rng.choice([0, 0.02, 0.1]), max_tokens=depth)
        drafted += int(np.count_nonzero(drafts))
    assert_same_learning(*twins.backends)
    assert drafted, "nothing was drafted"
    return {"drafted": drafted}
