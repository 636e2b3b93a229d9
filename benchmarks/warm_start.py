"""What a memory file gains: build it from the first half of each trace, and replay the second.

    python benchmarks/warm_start.py TRACE...

The exit code is 1 unless the warm start wins on every trace.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from traces import parse_traces

from echodraft import DraftConfig, Drafter
from echodraft.drafting.memory_file import MemoryFile, read_memory_file, write_memory_file
from echodraft.drafting.preload import Preload
from echodraft.replay.simulate import replay

CONFIG = DraftConfig(token_cost=0.02)
FIRST_REQUESTS = 20


def halves(turns):
    """Cut between two conversations, so that no turn finds its own past in the file."""
    cut = len(turns) // 2
    while np.array_equal(turns[cut].prompt[: len(turns[cut - 1].prompt)], turns[cut - 1].prompt):
        cut += 1
    return turns[:cut], turns[cut:]


def through_a_file(turns):
    preload = Preload.of(((turn.prompt, turn.output) for turn in turns), sys.maxsize)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "memory.safetensors")
        write_memory_file(path, MemoryFile(preload, "", ""))
        return read_memory_file(path).preload


def main():
    _, traces = parse_traces(argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    headers = "Cold", "Warm", f"First {FIRST_REQUESTS}, cold", f"First {FIRST_REQUESTS}, warm"
    table, lost = Table("Trace", "Tokens in the file", *headers), False
    for name, turns in traces.items():
        past, future = halves(turns)
        preload = through_a_file(past)
        speedups = [
            replay(Drafter(CONFIG, _preload=start), requests).speedup(CONFIG.token_cost)
            for requests in (future, future[:FIRST_REQUESTS])
            for start in (None, preload)
        ]
        table.add_row(name, f"{preload.output_tokens:,}", *(f"{value:.2f}" for value in speedups))
        lost |= speedups[1] <= speedups[0]
    Console().print(table)
    return int(lost)


if __name__ == "__main__":
    sys.exit(main())
