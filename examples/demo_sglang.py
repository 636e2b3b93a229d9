"""Serve one model on real SGLang three ways, and compare speed and output. Run by `make demo`."""

import statistics
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from tests.rigs.demo import CODE_EDIT, LONG_COPY, MIXED_BATCH, PROSE, Workload, report_differences
from tests.rigs.sglang import NGRAM, SGLang

# The servers take turns, so that a slow spell of the machine hits all alike. The long prompt runs
# once, because its prefill takes long on a CPU.
ROUNDS = ((CODE_EDIT, 3), (LONG_COPY, 1), (PROSE, 3), (MIXED_BATCH, 3))
WARM_UP = Workload("warm-up", ["Monday, Tuesday, Wednesday,"], 32)
IDLE_QUIETLY = "--sleep-on-idle"


class Run(NamedTuple):
    outputs: list[list[int]]
    tokens_per_second: float
    tokens_per_step: float


def run(server, workload):
    """Send a workload to an empty cache and memory. Decoding is timed from the first token."""
    server.flush()
    latest, first_token = {}, None
    for event in server.stream(workload.prompts, workload.max_new_tokens, {"ignore_eos": True}):
        first_token = first_token or time.perf_counter()
        latest[event["index"]] = event
    seconds = time.perf_counter() - first_token
    answers = [latest[index] for index in sorted(latest)]
    decoded = [len(answer["output_ids"]) - 1 for answer in answers]
    steps = [a["meta_info"].get("spec_verify_ct", n) for a, n in zip(answers, decoded, strict=True)]
    return Run(
        [a["output_ids"] for a in answers], sum(decoded) / seconds, sum(decoded) / sum(steps)
    )


def compare(ways, rounds, title):
    """`ways` maps names to servers that are not yet started. The first is the baseline."""
    console = Console()
    headers = ("Tokens/s", "vs plain", "Tokens per step")
    table = Table("Request", "Server", *(Column(h, justify="right") for h in headers), title=title)
    outputs = {way: {} for way in ways}
    with ExitStack() as stack:
        for way, server in ways.items():
            console.print(f"Starting SGLang with {way}")
            run(stack.enter_context(server), WARM_UP)
        for workload, repeats in rounds:
            console.print(f"Running the {workload.name}")
            turns = [[run(server, workload) for server in ways.values()] for _ in range(repeats)]
            plain = statistics.median(turn[0].tokens_per_second for turn in turns)
            for way, runs in zip(ways, zip(*turns, strict=True), strict=True):
                outputs[way][workload.name] = [ids for run in runs for ids in run.outputs]
                speed = statistics.median(run.tokens_per_second for run in runs)
                per_step = statistics.median(run.tokens_per_step for run in runs)
                figures = f"{speed:.1f}", f"{speed / plain:.2f}x", f"{per_step:.2f}"
                table.add_row(workload.name, way, *figures)
            table.add_section()
    console.print(table)
    return report_differences(outputs)


def main():
    ways = {
        "no speculation": SGLang(IDLE_QUIETLY),
        "stock NGRAM": SGLang(IDLE_QUIETLY, *NGRAM, env={"ECHODRAFT": "0"}),
        "echodraft": SGLang(IDLE_QUIETLY, *NGRAM),
    }
    return compare(ways, ROUNDS, "SmolLM2-135M-Instruct, float32, one CPU thread")


if __name__ == "__main__":
    sys.exit(main())
