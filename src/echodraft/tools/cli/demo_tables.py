"""The result of `echodraft demo`, for people."""

from typing import Any

from rich.table import Column, Table

from echodraft.tools.cli import common
from echodraft.tools.demo.engines import OURS, PLAIN
from echodraft.tools.demo.report import SPEED

_OUTPUTS = {"same": "Same output", "near_tie": "Near-tie", "different": "Different"}


def print_report(report: dict[str, Any]) -> None:
    engine, device = report["engine"], report["device"]
    common.echo(
        f"{report['model']} on {engine} {report['versions'][engine]}, "
        f"{device['type']} ({device['name']})"
    )
    common.output().print(_table(report))
    common.echo(_verdict(report["outputs"]))
    for line in report["start_up"]:
        if "the self-check" in line:
            common.echo(f"At start-up: {line}")
    common.print_notes(report["notes"])


def _table(report: dict[str, Any]) -> Table:
    outputs, repeats = report["outputs"]["servers"], report["settings"]["repeats"]
    table = Table(
        Column("Workload", overflow="fold"),
        *(Column(common.printable(name), justify="right", overflow="fold") for name in outputs),
        Column("echodraft\nover the\nbest stock", justify="right", overflow="fold"),
        title="Tokens a second, and the ratio to plain decoding: "
        + (f"median of {repeats} (range)" if repeats > 1 else "one run"),
        show_lines=True,
    )
    for name, servers in report["groups"].items():
        cells = (_speed(results[SPEED], server) for server, results in servers.items())
        lead = report["over_best_stock"][name]["ratio"]
        spread = f"\n({lead['min']:.2f}-{lead['max']:.2f})" * (repeats > 1)
        table.add_row(name.replace(", ", ",\n"), *cells, f"{lead['median']:.2f}x{spread}")
    counts = ("\n".join(str(each[kind]) for kind in _OUTPUTS) for each in outputs.values())
    table.add_row("\n".join(_OUTPUTS.values()), *counts)
    return table


def _speed(figure: dict[str, Any], server: str) -> str:
    return f"{figure['median']:,.1f}" + f"\n{figure['ratio']['median']:.2f}x" * (server != PLAIN)


def _verdict(outputs: dict[str, Any]) -> str:
    total, margin = outputs["requests"], outputs["near_tie_margin"]
    ours, plain = outputs["servers"][OURS], outputs["servers"][PLAIN]
    if not ours["differences"]:
        return f"The outputs agree: all {total} of echodraft's have plain decoding's tokens."
    itself = (
        f"Plain decoding differs from itself at another batch size in {len(plain['differences'])}."
    )
    if not ours["different"]:
        return (
            f"The outputs agree up to rounding. {ours['near_tie']} of echodraft's {total} part "
            "from plain decoding's, each at a near-tie, where the two best tokens were within "
            f"{margin:.2g} in log-probability. {itself}"
        )
    if unjudged := sum(each["margin"] is None for each in ours["differences"]):
        itself += f" For {unjudged} of echodraft's, the engine gave no log-probability to judge by."
    return (
        f"The outputs DIFFER. {ours['different']} of echodraft's {total} part from plain "
        f"decoding's where no near-tie explains it. {itself} Please send us the file that --report "
        "writes."
    )
