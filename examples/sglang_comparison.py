"""Time SGLang servers on the example requests, and check that their greedy tokens agree."""

import time
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from tests.rigs.demo import Workload, report_differences

WARM_UP = Workload("warm-up", ["Monday, Tuesday, Wednesday,"], 32)
HEADERS = ("Tokens/s", "vs plain", "Tokens/step", "ms/token", "First token, ms")


class Run(NamedTuple):
    outputs: list[list[int]]
    tokens_per_second: float
    tokens_per_step: float
    first_token_seconds: float


def run(server, workload):
    """Send a workload to an empty cache and memory. Decoding is timed from the first token."""
    server.flush()
    latest, sent, first_token = {}, time.perf_counter(), None
    for event in server.stream(workload.prompts, workload.max_new_tokens, {"ignore_eos": True}):
        first_token = first_token or time.perf_counter()
        latest[event["index"]] = event
    seconds = time.perf_counter() - first_token
    outputs = [latest[index]["output_ids"] for index in sorted(latest)]
    each = workload.max_new_tokens - 1
    steps = sum(event["meta_info"].get("spec_verify_ct", each) for event in latest.values())
    decoded = each * len(outputs)
    return Run(outputs, decoded / seconds, decoded / steps, first_token - sent)


def measure(servers, rounds):
    """Start `servers`, a dict by name, and return `runs[name][workload]`.

    `rounds` pairs each workload with its repeats. The servers take turns, so that a slow spell of
    the machine hits all alike.
    """
    runs = {name: {workload.name: [] for workload, _ in rounds} for name in servers}
    with ExitStack() as stack:
        for name, server in servers.items():
            print(f"Starting SGLang with {name}", flush=True)
            run(stack.enter_context(server), WARM_UP)
        for workload, repeats in rounds:
            print(f"Running the {workload.name}", flush=True)
            for name, server in [*servers.items()] * repeats:
                runs[name][workload.name].append(run(server, workload))
    return runs


def report(runs, title):
    """Print the medians, with the first server as the baseline. Returns the exit code."""
    table = Table("Request", "Server", *(Column(h, justify="right") for h in HEADERS), title=title)
    for workload, baseline in next(iter(runs.values())).items():
        plain = median(run.tokens_per_second for run in baseline)
        for name, workloads in runs.items():
            outputs, *figures = zip(*workloads[workload], strict=True)
            speed, per_step, first_token = map(median, figures)
            per_token = len(outputs[0]) / speed
            cells = f"{speed:.1f}", f"{speed / plain:.2f}x", f"{per_step:.2f}"
            table.add_row(
                workload, name, *cells, f"{per_token * 1e3:.1f}", f"{first_token * 1e3:.0f}"
            )
        table.add_section()
    Console(width=100).print(table)
    return report_differences(
        {
            name: {
                key: [ids for run in done for ids in run.outputs] for key, done in workloads.items()
            }
            for name, workloads in runs.items()
        }
    )
