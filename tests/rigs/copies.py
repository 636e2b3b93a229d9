"""The ways to copy a drafter, and what must hold for each on either backend."""

import copy
import pickle
from functools import cache
from multiprocessing.reduction import ForkingPickler

from echodraft import DraftConfig, Drafter


def out_of_band(drafter):
    """As Ray sends arrays: they arrive read-only."""
    buffers = []
    data = pickle.dumps(drafter, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


WAYS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda drafter: pickle.loads(pickle.dumps(drafter)),
    "out of band": out_of_band,
    "multiprocessing": lambda drafter: pickle.loads(ForkingPickler.dumps(drafter)),
}


def busy_drafter(backend):
    """It has a drafted request, one with an unread commit, and one that has just finished."""
    drafter = Drafter(DraftConfig(max_draft_tokens=2, memory_mb=0.01, token_cost=0), backend)
    for request_id in range(3):
        drafter.start(request_id, [request_id, 10, 11] * 9)
    drafter.propose([0])
    drafter.extend(1, [1, 10])
    drafter.extend(2, [20, 21, 22])
    drafter.finish(2)
    return drafter


def carry_on(drafter):
    drafter.start(3, [20])
    drafts = drafter.propose([0, 1, 3])
    drafter.extend(0, [0, 10])
    return drafts + drafter.propose([0])


@cache
def _without_a_copy(backend):
    return carry_on(busy_drafter(backend))


def check_independent(way, backend):
    original = busy_drafter(backend)
    duplicate = WAYS[way](original)
    for request_id in range(2):
        original.finish(request_id)
        original.start(request_id, [666, 667, 668] * 9, scope="another")
    expected = _without_a_copy(backend)
    assert [draft.tokens for draft in expected] == [[0, 10], [11, 1], [21, 22], [11, 0]]
    assert carry_on(duplicate) == expected
    assert original.propose([0])[0].tokens == [666, 667]
