"""Serve one model on real vLLM four ways, and compare work and output. Run by `make demo`."""

import sys
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from tests.rigs.demo import CODE_EDIT, PROSE, Workload, prompt, report_differences
from tests.rigs.vllm import VLLM, accepted_by_step, speculate

TOKEN_COST = 0.1
DRAFT_TOKENS = 8
WORKLOADS = (CODE_EDIT, PROSE, Workload("list", [prompt("list")], 64))


class Work(NamedTuple):
    """What decoding took, counted where the model gets its input. Padding is work too."""

    steps: int
    verified: int
    accepted: int

    @property
    def speedup(self):
        return (self.steps + self.accepted) / (self.steps + TOKEN_COST * self.verified)


def run(server, workload):
    first = len(server.steps())
    [output] = server.generate(workload.prompts, workload.max_new_tokens)
    drafts = (step["drafts"][0] for step in server.steps()[first:] if not step["prefill"])
    verified, accepted = zip(*accepted_by_step(drafts, output), strict=True)
    return [output], Work(len(verified), sum(map(len, verified)), sum(accepted))


def main():
    length = {"num_speculative_tokens": DRAFT_TOKENS}
    flags = {"ECHODRAFT_BACKEND": "triton", "ECHODRAFT_TOKEN_COST": str(TOKEN_COST)}
    ways = {
        "no speculation": VLLM(),
        "ngram_gpu": VLLM(
            *speculate("ngram_gpu", prompt_lookup_min=2, prompt_lookup_max=5, **length)
        ),
        "suffix": VLLM(*speculate("suffix", **length)),
        "echodraft": VLLM(*speculate(**length), env=flags),
    }
    console = Console()
    outputs, work = {way: {} for way in ways}, {way: {} for way in ways}
    for way, server in ways.items():
        console.print(f"Running vLLM with {way}")
        with server:
            for workload in WORKLOADS:
                outputs[way][workload.name], work[way][workload.name] = run(server, workload)
        work[way]["all"] = Work(*map(sum, zip(*work[way].values(), strict=True)))

    headers = ("Steps", "Verified", "Accepted", "Modelled speed-up")
    table = Table(
        "Request",
        "Server",
        *(Column(header, justify="right") for header in headers),
        title="SmolLM2-135M-Instruct, float32, on the CPU rig",
        caption=f"The rig times nothing. The model: a draft token costs {TOKEN_COST} of a step.",
    )
    for name in work["echodraft"]:
        for way in ways:
            done = work[way][name]
            table.add_row(name, way, *map(str, done), f"{done.speedup:.2f}x")
        table.add_section()
    console.print(table)
    return report_differences(outputs)


if __name__ == "__main__":
    sys.exit(main())
