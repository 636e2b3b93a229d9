"""Each load: a machine and its traffic, by group and by name."""

import numpy as np

from benchmarks.loads import machines
from benchmarks.loads.machines import Machine
from benchmarks.loads.traffic import STEPS, Clients, Scripted

GQA, MLA = Machine(), Machine(attention=machines.latent)
UNSPLIT = Machine(attention=machines.unsplit)
MOE = Machine(machines.experts)
MISPROFILED_MOE = MOE._replace(dummy_rows=machines.same_experts)
TILES_OF_64, TILES_OF_128 = Machine(machines.tiles(64, 1, 5)), Machine(machines.tiles(128, 3, 4))


def even(size, context):
    """Each is a number, or a function of the step's number."""
    size_at, context_at = (x if callable(x) else lambda _, x=x: x for x in (size, context))
    return lambda number: np.full(size_at(number), int(context_at(number)))


def in_turn(first, second, steps):
    return lambda number: second if number // steps % 2 else first


def cycle(least, most, steps):
    return lambda number: least + number // steps % (most - least + 1)


def growing(number):
    return 1000 * 100 ** (number / STEPS)


def one_long(steps=STEPS):
    """It is there for so many steps, and then away for as many."""
    return lambda number: [in_turn(100_000, 500, steps)(number), *[500] * 15]


def heavy_tailed(size):
    """Every ten steps a request is replaced. The median has 2,000 tokens."""
    drawn = np.random.default_rng(0).lognormal(np.log(2000), 1.5, size + STEPS // 10)
    drawn = drawn.clip(50, 120_000).astype(np.int64)
    return lambda number: np.roll(drawn[number // 10 :][:size], number // 10)


def bursts(number, chance):
    return 2048 if number % 100 < 60 else 0


def some_steps(share, rows):
    return lambda number, chance: rows if chance < share else 0


def any_size(number, chance):
    """Two steps in three have a prefill, of 1 to 4,096 rows."""
    return int(4096 ** (1.5 * chance - 0.5))


def _closed_loops():
    mla, gqa = MLA._replace(prefill_attention=7.2e-6), GQA._replace(prefill_attention=1.3e-6)
    for prompt, chunk, requests in (30_000, 2048, 120), (8000, 512, 150), (8000, 2048, 150):
        name, clients = (
            f"{prompt // 1000}k in chunks of {chunk}",
            Clients((prompt,), chunk, requests),
        )
        yield f"MLA, {name}", (mla, clients)
        yield f"MLA, {name}, with rests", (mla, clients._replace(decodes_only=50))
        yield f"GQA, {name}", (gqa, clients)


GROUPS = {
    "Batch sizes, experts and tiles": {
        "32 requests": (GQA, Scripted(even(32, 2000))),
        "2 and 250 requests in turn": (GQA, Scripted(even(in_turn(250, 2, 50), 1000))),
        "130 and 256 requests in turn": (GQA, Scripted(even(in_turn(256, 130, 5), 500))),
        "MoE, 1 request": (MOE, Scripted(even(1, 2000))),
        "MoE, 8 requests": (MOE, Scripted(even(8, 2000))),
        "misprofiled MoE": (MISPROFILED_MOE, Scripted(even(8, 2000))),
        "tiles of 128": (TILES_OF_128, Scripted(even(cycle(100, 128, 3), 500))),
        "tiles of 64": (TILES_OF_64, Scripted(even(cycle(33, 64, 5), 500))),
        "one full tile": (TILES_OF_64, Scripted(even(64, 500))),
    },
    "Contexts that grow or change": {
        "GQA, growing": (GQA, Scripted(even(8, growing))),
        "MLA, growing": (MLA, Scripted(even(16, growing))),
        "unsplit, growing": (UNSPLIT, Scripted(even(1, growing))),
        "MLA, 500 and 60k in turn": (MLA, Scripted(even(32, in_turn(500, 60_000, 100)))),
    },
    "One request of 100k among 15 short ones": {
        "MLA, one long": (MLA, Scripted(one_long())),
        "unsplit, one long": (UNSPLIT, Scripted(one_long())),
        "unsplit, one long for 100 steps": (UNSPLIT, Scripted(one_long(100))),
        "unsplit, one long for 20 steps": (UNSPLIT, Scripted(one_long(20))),
    },
    "Prefills in many steps": {
        "bursts, 128 requests": (GQA, Scripted(even(128, 2000), bursts)),
        "MLA, bursts": (MLA, Scripted(even(32, 30_000), bursts)),
        "MLA, 99% prefills": (MLA, Scripted(even(32, 30_000), some_steps(0.99, 512))),
        "MLA, only prefills": (MLA, Scripted(even(32, 30_000), some_steps(1, 512))),
        "GQA, only prefills": (GQA, Scripted(even(32, 30_000), some_steps(1, 512))),
        "misprofiled MoE, prefills": (
            MISPROFILED_MOE,
            Scripted(even(cycle(5, 8, 7), 2000), some_steps(0.3, 64)),
        ),
    },
    "48 clients with long prompts": dict(_closed_loops()),
    "Other kernels, and mixed contexts": {
        "sliding window": (Machine(attention=machines.windowed), Scripted(heavy_tailed(24))),
        "four rows a pass": (
            Machine(attention=machines.four_rows_a_pass),
            Scripted(heavy_tailed(48), any_size),
        ),
        "MLA, mixed, padded": (MLA._replace(pads_drafts=True), Scripted(heavy_tailed(20))),
        "unsplit, mixed, noisy": (UNSPLIT._replace(noise=0.15), Scripted(heavy_tailed(12))),
        "dummy contexts are cached": (
            GQA._replace(dummy_attention=lambda contexts, widths: 1.3e-6 * (contexts @ widths)),
            Scripted(heavy_tailed(64)),
        ),
        "slow launches": (
            GQA._replace(launching=(1.0, 15.0)),
            Scripted(even(16, 1500), lambda number, chance: int(chance > 0.5) * int(500 * chance)),
        ),
        "MoE and MLA, mixed prompts": (
            MOE._replace(attention=machines.latent, prefill_attention=7.2e-6),
            Clients((300, 2000, 40_000, 800, 6000), 1024, 120, clients=24, output=400),
        ),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
