"""Time the drafter on one core, and weigh it.

    python benchmarks/speed.py TRACE...

Contexts are cut from the traces' text, and each request then goes on as that text does. Only the
calls to `propose` and `extend` are timed. The exit code is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
import tracemalloc

import numpy as np
from rich.console import Console
from rich.table import Table
from traces import parse_traces

from echodraft import DraftConfig, Drafter
from echodraft.replay.simulate import accepted_path

BATCH = 64
STEPS = 200
ROOM = 9 * STEPS + 9  # tokens that a request may commit
SHORT, LONG = 4096, 131072
SETTINGS = {"chain, cost 0.1": ("chain", 0.1), "tree, cost 0": ("tree", 0)}


def step_microseconds(config, texts, context):
    """The mean time of `propose` and `extend`, for one request and one step."""
    drafter, ids = Drafter(config), list(range(len(texts)))
    for request_id, text in enumerate(texts):
        drafter.start(request_id, text[:context])
    upcoming = [text[context:].tolist() for text in texts]
    spent = 0.0
    for _ in range(STEPS):
        began = time.perf_counter()
        drafts = drafter.propose(ids)
        spent += time.perf_counter() - began
        counts = [len(accepted_path(d, u[:8])) + 1 for d, u in zip(drafts, upcoming, strict=True)]
        commits = [text[:count] for text, count in zip(upcoming, counts, strict=True)]
        upcoming = [text[count:] for text, count in zip(upcoming, counts, strict=True)]
        began = time.perf_counter()
        for request_id, committed in enumerate(commits):
            drafter.extend(request_id, committed)
        spent += time.perf_counter() - began
    return spent / STEPS / len(texts) * 1e6


def start_milliseconds(prompt):
    drafter, times = Drafter(), []
    for request_id in range(BATCH):
        began = time.perf_counter()
        drafter.start(request_id, prompt)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def footprint(texts):
    """MiB held when idle, and the bytes that each live token adds."""
    tracemalloc.start()
    drafter = Drafter()
    idle, _ = tracemalloc.get_traced_memory()
    for request_id, text in enumerate(texts):
        drafter.start(request_id, text[:-1])
        drafter.extend(request_id, text[-1:])
    drafter.propose(range(len(texts)))
    busy, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return idle / (1 << 20), (busy - idle) / sum(map(len, texts))


def whole_text(traces):
    """Every conversation once: a turn's prompt repeats the turns before it."""
    pieces, known = [], []
    for turn in (turn for turns in traces.values() for turn in turns):
        tokens = turn.prompt.tolist() + turn.output
        pieces += tokens[len(known) if tokens[: len(known)] == known else 0 :]
        known = tokens
    return np.array(pieces, np.int32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    _, traces = parse_traces(parser)
    text = whole_text(traces)
    if len(text) < 2 * LONG:
        parser.error(f"the traces hold {len(text)} tokens, and {2 * LONG} are needed")

    def cuts(context):
        starts = np.linspace(0, len(text) - context - ROOM, BATCH, dtype=int)
        return [text[start : start + context + ROOM] for start in starts]

    random, size = np.random.default_rng(0), LONG + ROOM
    workloads = [
        ("text, 4k context", cuts(SHORT), SHORT, 25),
        ("text, 128k context", cuts(LONG), LONG, 100),
        ("one token repeated, 128k", [np.full(size, 7)] * BATCH, LONG, 400),
        ("two tokens in turn, 128k", [np.resize([7, 8], size)] * BATCH, LONG, 400),
        ("two tokens at random, 128k", list(random.integers(7, 9, (BATCH, size))), LONG, 400),
        (
            "one token, rarely another, 128k",
            list(7 + (random.random((BATCH, size)) < 0.01)),
            LONG,
            400,
        ),
    ]
    table, missed = Table("Microseconds a request and step", *SETTINGS, "Target"), False
    for name, texts, context, target in workloads:
        times = [
            step_microseconds(DraftConfig(shape=shape, token_cost=cost), texts, context)
            for shape, cost in SETTINGS.values()
        ]
        table.add_row(name, *(f"{value:.1f}" for value in times), str(target))
        missed |= max(times) >= target
    Console().print(table)

    start = start_milliseconds(text[:LONG].astype(np.int64))
    print(f"start, 128k-token array: {start:.2f} ms (target 2)")
    for context in SHORT, LONG:
        idle, per_token = footprint(cuts(context))
        print(
            f"memory: {idle:.1f} MiB, and {per_token:.1f} bytes a live token at {context // 1024}k"
        )
    return int(missed or start >= 2)


if __name__ == "__main__":
    sys.exit(main())
