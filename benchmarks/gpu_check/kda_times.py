"""KDA verify's time a layer, for each way to activate its gates and each tile."""

import itertools
from functools import partial
from types import SimpleNamespace

from benchmarks import kda_verify

_TOY = {"batches": [1], "steps": [2], "tiles": [128], "heads": 1, "layers": 1}
_TOY |= {"warmup": 0, "samples": 1}


def plan(options):
    settings = kda_verify.DEFAULTS | (_TOY if options.toy else {})
    args = SimpleNamespace(**settings, device=options.device, vendor=False)
    return settings, [
        ({"batch": batch, "steps": steps}, partial(compare, batch, steps, args))
        for batch, steps in itertools.product(args.batches, args.steps)
    ]


def compare(batch, steps, args):
    ways = kda_verify.compare(batch, steps, args)
    best = min(ways, key=lambda way: way["median_us"])
    return {f"best_{name}": best[name] for name in ("gates", "tile", "median_us")} | {"ways": ways}
