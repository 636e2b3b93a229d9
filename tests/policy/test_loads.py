"""Never slower than plain decoding, on the simulated servers of `benchmarks.planner_loads`."""

import pytest

from benchmarks.loads.cases import CASES
from benchmarks.loads.server import ROOM, SHAPES, TEXTS, Simulated
from benchmarks.planner_loads import LEAST, speedup


@pytest.mark.parametrize("room", [ROOM, None], ids=["profiled contexts", "learned contexts"])
@pytest.mark.parametrize(
    ("case", "shape", "text", "least"),
    [
        ("unsplit, one long for 20 steps", "device lengths", "sampled", 1.05),
        ("MLA, 500 and 60k in turn", "one width, forecast", "chat", LEAST),
        ("MLA, only prefills", "device lengths", "chat", LEAST),
        ("MLA, one long", "device lengths", "chat", 1.5),
    ],
)
def test_a_short_run(case, shape, text, least, room):
    machine, traffic = CASES[case]
    assert traffic.speedup(Simulated(machine, shape, text, room=room), steps=900) > least


def test_clients_whose_long_prompts_set_the_pace():
    machine, clients = CASES["MLA, 8k in chunks of 512"]
    assert speedup((machine, clients._replace(requests=80)), "device lengths", "chat") > 0.985


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_text_and_shape(case):
    found = {(shape, text): speedup(CASES[case], shape, text) for shape in SHAPES for text in TEXTS}
    assert {key: value for key, value in found.items() if value < LEAST} == {}
