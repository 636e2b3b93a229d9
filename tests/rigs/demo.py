"""What the demos share: the example requests, and the check that all ways agree."""

from pathlib import Path
from typing import NamedTuple

REQUESTS = Path(__file__).parents[2] / "examples" / "requests"


class Workload(NamedTuple):
    """Prompts that are sent together."""

    name: str
    prompts: list[str]
    max_new_tokens: int


def prompt(name):
    return (REQUESTS / f"{name}.txt").read_text().removesuffix("\n")


CODE_EDIT = Workload("code edit", [prompt("code-edit")], 112)
LONG_COPY = Workload("long copy", [prompt("long-copy")], 96)
PROSE = Workload("prose", [prompt("prose")], 96)
MIXED_BATCH = Workload("mixed batch", [prompt(name) for name in ("code-edit", "prose", "list")], 64)


def _common_length(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def report_differences(outputs):
    """Compare each way with the first, and return the demo's exit code.

    `outputs[way][workload]` has the token ids of each request.
    """
    (baseline, expected), *others = outputs.items()
    differences = [
        f"{way} differs from {baseline} on {workload}, request {index}, at token "
        f"{_common_length(got, want)}"
        for way, workloads in others
        for workload, requests in workloads.items()
        for index, (got, want) in enumerate(zip(requests, expected[workload], strict=True))
        if got != want
    ]
    print("\n".join(differences) or f"Every greedy token is the same as with {baseline}.")
    return int(bool(differences))
