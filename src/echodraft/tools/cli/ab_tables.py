"""The result of `echodraft ab`, for people."""

from typing import Any

from rich.table import Column, Table

from echodraft.tools.ab.summary import PERCENTILES
from echodraft.tools.cli import common

_COLUMNS = {
    "first_token_ms": ("TTFT,\nms", ",.0f"),
    "token_ms": ("TPOT,\nms", ".1f"),
    "tokens_per_second": ("Throughput,\ntokens/s", ",.1f"),
    "tokens_per_step": ("Tokens\nper step", ".2f"),
}
_WORK_COLUMNS = {"steps": "Steps", "rows": "Rows", "verified": "Verified", "accepted": "Accepted"}
_SHOWN_DIVERGENCES = 10


def print_summary(summary: dict[str, Any]) -> None:
    for name, servers in summary["groups"].items():
        common.output().print(_speed_table(name, servers), _percentile_table(name, servers))
    common.output().print(_work_table(summary))
    common.print_log(summary["log"])
    common.print_notes(summary["notes"])
    _print_divergences(summary)


def _cell(figure: dict[str, Any] | None, form: str, is_baseline: bool, repeats: int) -> str:
    if figure is None:
        return "-"
    lines, ratio = [format(figure["median"], form)], figure["ratio"]
    if ratio and not is_baseline:
        lines.append(f"{ratio['median']:.2f}x")
        if repeats > 1:
            lines.append(f"({ratio['min']:.2f}-{ratio['max']:.2f})")
    return "\n".join(lines)


def _speed_table(name: str, servers: dict[str, Any]) -> Table:
    name = common.printable(name)
    repeats = next(iter(servers.values()))["repeats"]
    table = Table(
        Column("Server", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header, _ in _COLUMNS.values()),
        title=f"{name}: median of {repeats}, ratio to the first server (range)"
        if repeats > 1
        else f"{name}: one run, ratio to the first server",
        show_lines=True,
    )
    for index, (server, results) in enumerate(servers.items()):
        cells = (
            _cell(results[key], form, not index, repeats) for key, (_, form) in _COLUMNS.items()
        )
        table.add_row(common.printable(server), *cells)
    return table


def _percentile_table(name: str, servers: dict[str, Any]) -> Table:
    columns = [(key, f"p{p}") for key in ("first_token_ms", "token_ms") for p in PERCENTILES]
    table = Table(
        Column("Server", overflow="fold"),
        *(Column(f"{_COLUMNS[key][0][:4]}\n{p}", justify="right") for key, p in columns),
        title=f"{common.printable(name)}: over the requests of all repeats, ms",
    )
    for server, results in servers.items():
        found = results["percentiles"]
        cells = (
            format(found[key][p], _COLUMNS[key][1]) if found[key] else "-" for key, p in columns
        )
        table.add_row(common.printable(server), *cells)
    return table


def _work_cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}x"


def _work_table(summary: dict[str, Any]) -> Table:
    sections = [
        (name, {server: results["work"] for server, results in servers.items()})
        for name, servers in summary["groups"].items()
    ]
    sections += [("all", summary["total_work"])] * (len(sections) > 1)
    columns = dict(_WORK_COLUMNS)
    if any("modelled_speedup" in (work or ()) for work in summary["total_work"].values()):
        columns["modelled_speedup"] = "Modelled\nspeed-up"
    table = Table(
        "Group",
        Column("Server", overflow="fold"),
        *(Column(header, justify="right") for header in columns.values()),
        title="Decode steps, rows computed and draft tokens",
    )
    for name, servers in sections:
        for server, work in servers.items():
            cells = (_work_cell((work or {}).get(key)) for key in columns)
            table.add_row(*map(common.printable, (name, server)), *cells)
        table.add_section()
    return table


def _print_divergences(summary: dict[str, Any]) -> None:
    divergences = summary["divergences"]
    for each in divergences[:_SHOWN_DIVERGENCES]:
        unit = "character" if each["token"] is None else "token"
        file = f" in {each['file']}" * (len(summary["log"]["files"]) > 1)
        common.echo(
            f"{each['server']} diverges on the request of line {each['line']}{file}, repeat "
            f"{each['repeat']}, at {unit} {each[unit]}: after {each['after']!r} comes "
            f"{each['got']!r}, not {each['expected']!r}"
        )
    if divergences:
        common.echo(
            f"{len(divergences)} greedy outputs differ from the first run. In 16-bit types a "
            "near-tie can flip with the batch's shape. In float32 none should."
        )
    elif summary["greedy_requests"]:
        common.echo("Every greedy output is the same on all servers.")
    else:
        common.echo("No request is greedy, so the outputs were not compared.")
