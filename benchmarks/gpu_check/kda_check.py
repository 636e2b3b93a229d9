"""KDA verify against its float64 reference: the output, every snapshot, and no stray write."""

from functools import partial

from tests.rigs import kda


def plan(options):
    if options.toy:
        calls = [kda.Case(key_size=16, value_size=16, steps=2)]
    else:
        # Nearly every case compiles, so each mode meets each tile and width only once.
        diagonal = (32, 16), (64, 8), (128, 3)
        calls = [case for case in kda.GRID if (case.tile, case.steps) in diagonal]
        calls += [case for case in kda.EDGES if case.gates == "parallel"]
    return {}, [({"call": str(case)}, partial(check, case, options.device)) for case in calls]


def check(case, device):
    kda.check(case, device)
    return {}
