"""`echodraft ab`: did it help?"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from rich.table import Column, Table

from echodraft.ab.launch import FlagSet, ServerError, interrupt, signals_handled_by
from echodraft.ab.workload import read_groups
from echodraft.cli import common

EXAMPLES = common.examples(
    'echodraft ab requests.jsonl -f "plain:" -f "ours: --speculative-algorithm NGRAM" '
    "-- python -m sglang.launch_server --model-path MODEL",
    "echodraft ab requests.jsonl -f ECHODRAFT=0 -f ECHODRAFT=1 -c 32 -- vllm serve MODEL "
    '--speculative-config \'{"method": "echodraft"}\'',
    "echodraft ab requests.jsonl --url http://127.0.0.1:8000 --url http://127.0.0.1:8001",
    exits="1 a greedy output differs, 2 bad input, 3 a server failed",
)
_COLUMNS = {
    "first_token_ms": ("TTFT,\nms", ",.0f"),
    "token_ms": ("TPOT,\nms", ".1f"),
    "tokens_per_second": ("Throughput,\ntokens/s", ",.1f"),
    "tokens_per_step": ("Tokens\nper step", ".2f"),
}
_SHOWN_DIVERGENCES = 10


def ab(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="REQUESTS",
            help="JSON Lines of OpenAI request bodies, or a log. Greedy unless they say otherwise.",
        ),
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]",
            help="Starts the server. It gets --host and --port, unless it has them or {port}.",
        ),
    ] = None,
    flags: Annotated[
        list[str] | None,
        typer.Option(
            "--flags",
            "-f",
            help="One way to run the command: an optional 'LABEL:', then NAME=VALUE settings, "
            "then more arguments. Give two or more. The first is the baseline.",
        ),
    ] = None,
    url: Annotated[
        list[str] | None,
        typer.Option(help="A running server, in place of a set of flags. URLs come first."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option("--concurrency", "-c", min=1, help="Requests in flight.")
    ] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each request.")] = 3,
    max_tokens: Annotated[int, typer.Option(min=1, help="For requests that set none.")] = 256,
    together: Annotated[
        bool,
        typer.Option(
            "--together", help="Keep all servers up and let them take turns, if they fit."
        ),
    ] = False,
    token_cost: Annotated[
        float | None, typer.Option(min=0, help="Also give the modelled speed-up at this cost.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds that a server may take to start or to answer.")
    ] = 1800,
    api_key: Annotated[str | None, typer.Option(help="The servers' key.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Run the same requests on each server, and compare speed and greedy output."""
    from echodraft.ab.experiment import Experiment
    from echodraft.ab.summary import summarise

    with common.exit_on(ValueError), common.exit_on(ServerError, common.ExitCode.SERVER_FAILED):
        contenders = _contenders(command or [], flags or [], url or [])
        groups = read_groups(path, max_tokens, repeats)
        logs = Path(tempfile.mkdtemp(prefix="echodraft-ab-"))
        with signals_handled_by(interrupt), common.progress_bar("Starting") as on_progress:
            experiment = Experiment(
                groups=groups,
                concurrency=concurrency,
                command=command or [],
                logs=logs,
                api_key=api_key,
                timeout=timeout,
                on_progress=on_progress,
            )
            runs = experiment.run(contenders, together or not flags)
        shutil.rmtree(logs)  # after a failure they stay, for the user to read

    summary = summarise(groups, runs, token_cost)
    if as_json:
        common.print_json(summary)
    else:
        common.output().print(*map(_speed_table, summary["groups"].items()), _work_table(summary))
        _print_divergences(summary)
    if summary["divergences"]:
        raise typer.Exit(common.ExitCode.FINDING)


def _contenders(
    command: Sequence[str], flags: Sequence[str], urls: Sequence[str]
) -> list[FlagSet | str]:
    if len(flags) + len(urls) < 2:
        raise ValueError("give two or more of --flags and --url")
    if bool(command) != bool(flags):
        raise ValueError("--flags and a launch command, after --, go together")
    for url in urls:
        if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
            raise ValueError(f"--url must start with http:// or https://, got {url!r}")
    sets = [FlagSet.parse(text) for text in flags]
    names = [*urls, *(each.name for each in sets)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} is given twice. Give equal sets of flags different labels")
    return [*urls, *sets]


def _cell(figure: dict[str, Any] | None, form: str, is_baseline: bool, repeats: int) -> str:
    if figure is None:
        return "-"
    lines, ratio = [format(figure["median"], form)], figure["ratio"]
    if ratio and not is_baseline:
        lines.append(f"{ratio['median']:.2f}x")
        if repeats > 1:
            lines.append(f"({ratio['min']:.2f}-{ratio['max']:.2f})")
    return "\n".join(lines)


def _speed_table(group: tuple[str, dict[str, Any]]) -> Table:
    name, servers = group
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
        table.add_row(server, *cells)
    return table


def _work_table(summary: dict[str, Any]) -> Table:
    sections = [
        (name, {server: results["work"] for server, results in servers.items()})
        for name, servers in summary["groups"].items()
    ]
    sections += [("all", summary["total_work"])] * (len(sections) > 1)
    columns = {"steps": "Steps", "verified": "Verified", "accepted": "Accepted"}
    if any("modelled_speedup" in (work or ()) for work in summary["total_work"].values()):
        columns["modelled_speedup"] = "Modelled\nspeed-up"
    table = Table(
        "Group",
        Column("Server", overflow="fold"),
        *(Column(header, justify="right") for header in columns.values()),
        title="Decode steps and draft tokens",
    )
    for name, servers in sections:
        for server, work in servers.items():
            values = [(work or {}).get(key) for key in columns]
            cells = (
                "-" if v is None else f"{v:,}" if isinstance(v, int) else f"{v:.2f}x"
                for v in values
            )
            table.add_row(name, server, *cells)
        table.add_section()
    return table


def _print_divergences(summary: dict[str, Any]) -> None:
    divergences = summary["divergences"]
    for each in divergences[:_SHOWN_DIVERGENCES]:
        unit = "character" if each["token"] is None else "token"
        typer.echo(
            f"{each['server']} diverges on the request of line {each['line']}, repeat "
            f"{each['repeat']}, at {unit} {each[unit]}: after {each['after']!r} comes "
            f"{each['got']!r}, not {each['expected']!r}"
        )
    if divergences:
        typer.echo(
            f"{len(divergences)} greedy outputs differ from the first run. In 16-bit types a "
            "near-tie can flip with the batch's shape. In float32 none should."
        )
    elif summary["greedy_requests"]:
        typer.echo("Every greedy output is the same on all servers.")
    else:
        typer.echo("No request is greedy, so the outputs were not compared.")
