"""The counts of `make demo ENGINE=vllm`, from the report of `echodraft demo`."""

from benchmarks.tables import markdown
from echodraft.tools.ab.summary import modelled_speedup

TOKEN_COST = 0.1
COUNTS = "steps", "rows", "verified", "accepted"


def _speedup(groups):
    steps, rows = (sum(each["work"][count] for each in groups) for count in ("steps", "rows"))
    decoded = sum(each["tokens_per_step"]["median"] * each["work"]["steps"] for each in groups)
    return modelled_speedup(decoded, steps, rows, TOKEN_COST)


def table(results):
    workloads, rows = {}, []
    for name, group in results["groups"].items():
        workloads.setdefault(name.partition(",")[0], []).append(group)
    for server, work in results["total_work"].items():
        whole = _speedup([group[server] for group in results["groups"].values()])
        parts = (f"{_speedup([g[server] for g in groups]):.2f}" for groups in workloads.values())
        counts = (f"{work[count]:,}" for count in COUNTS)
        rows.append([server, *counts, f"{whole:.2f}x", " / ".join(parts)])
    header = *map(str.capitalize, COUNTS), "Modelled speed-up", " / ".join(workloads).capitalize()
    return markdown(["Server", *header], rows)
