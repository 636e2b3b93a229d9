"""Does a drafter that has seen days of other traffic still draft as well as a fresh one?

    python benchmarks/ageing.py TRACE...

Each trace is replayed on a fresh drafter, and on one that first served unrelated traffic in the
same scope, at batch 64. The exit code is 1 if a trace keeps under 0.97 of its speed-up.
"""

import argparse
import copy
import sys

import numpy as np
from rich.console import Console
from rich.table import Table
from traces import parse_traces

from echodraft import DraftConfig, Drafter
from echodraft.replay.simulate import replay

BATCH = 64
REQUEST_TOKENS = 512
STEP_TOKENS = 4
TARGET = 0.97
CONFIG = DraftConfig(shape="tree", token_cost=0.02)


def foreign_language(text, random):
    """Text with the structure of real text, under a new meaning for every id."""
    return random.permutation(text.max() + 1)[text]


def noise(text, random):
    """The common tokens of real text in random order, which spoils every short context."""
    return random.permutation(text)


def serve(drafter, text, disguise, tokens):
    random, ids = np.random.default_rng(0), range(BATCH)
    size = BATCH * REQUEST_TOKENS
    while tokens > 0:
        disguised = disguise(text, random)
        for batch in disguised[: len(text) // size * size].reshape(-1, BATCH, REQUEST_TOKENS):
            rows = batch.tolist()
            for request_id in ids:
                drafter.start(request_id, [])
            for start in range(0, REQUEST_TOKENS, STEP_TOKENS):
                drafter.propose(ids, max_tokens=STEP_TOKENS - 1)
                for request_id in ids:
                    drafter.extend(request_id, rows[request_id][start : start + STEP_TOKENS])
            for request_id in ids:
                drafter.finish(request_id)
            tokens -= size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=20_000_000)
    args, traces = parse_traces(parser)
    text = np.concatenate([turn.output for turns in traces.values() for turn in turns])
    if len(text) < BATCH * REQUEST_TOKENS:
        parser.error(f"the traces must hold {BATCH * REQUEST_TOKENS} generated tokens")

    veterans = {disguise: Drafter(CONFIG) for disguise in (foreign_language, noise)}
    for disguise, drafter in veterans.items():
        serve(drafter, text, disguise, args.tokens)

    table, worst = Table("Trace", "Fresh", "After foreign text", "After noise"), 1.0
    for name, turns in traces.items():
        fresh = replay(Drafter(CONFIG), turns).speedup(CONFIG.token_cost)
        ratios = [
            replay(copy.deepcopy(drafter), turns).speedup(CONFIG.token_cost) / fresh
            for drafter in veterans.values()
        ]
        table.add_row(name, f"{fresh:.3f}", *(f"{ratio:.3f}x" for ratio in ratios))
        worst = min(worst, *ratios)
    Console().print(table)
    return int(worst < TARGET)


if __name__ == "__main__":
    sys.exit(main())
