"""`echodraft replay`: what the drafter would gain on recorded conversations."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from echodraft import DraftConfig, Drafter
from echodraft.drafting.config import Shape
from echodraft.flags import read_flags
from echodraft.replay.simulate import TOKEN_COSTS, Tally, replay_turn
from echodraft.replay.trace import DEFAULT_TOKENIZER, TraceError, load_encoder, read_turns


def replay(
    trace: Annotated[
        Path, typer.Argument(help='JSON Lines of {"messages": [...]}, gzipped or not.')
    ],
    tokenizer: Annotated[
        str, typer.Option(help="A Hugging Face model, a model folder or a tokenizer.json.")
    ] = DEFAULT_TOKENIZER,
    shape: Annotated[Shape, typer.Option(help="The shape of the drafts.")] = DraftConfig.shape,
    max_draft_tokens: Annotated[
        int, typer.Option(help="The most tokens in one draft.")
    ] = DraftConfig.max_draft_tokens,
    token_cost: Annotated[
        list[float] | None,
        typer.Option(
            help="What one more verified token adds to a step, as a share of it. May be repeated.",
            show_default=", ".join(map(str, TOKEN_COSTS)),
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Replay recorded conversations through the drafter. It needs no model, engine or GPU.

    Example: echodraft replay chats.jsonl.gz --shape tree --token-cost 0.05
    """
    try:
        config = DraftConfig(
            max_draft_tokens=max_draft_tokens, shape=shape, memory_mb=read_flags().memory_mb
        )
        configs = [replace(config, token_cost=cost) for cost in token_cost or TOKEN_COSTS]
        rows = _measure(trace, tokenizer, configs)
    except ValueError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    if as_json:
        typer.echo(json.dumps({"results": rows}, indent=2))
    else:
        Console().print(_table(rows, config))


def _measure(trace: Path, tokenizer: str, configs: list[DraftConfig]) -> list[dict[str, Any]]:
    if not trace.exists():
        raise TraceError(f"{trace} does not exist")
    turns = read_turns(trace, load_encoder(tokenizer))
    runs = [(Drafter(config), Tally()) for config in configs]
    console = Console(stderr=True)
    for turn in track(
        turns, "Replaying", console=console, transient=True, disable=not console.is_terminal
    ):
        for drafter, tally in runs:
            replay_turn(drafter, turn, tally)
    if not runs[0][1].steps:
        raise TraceError(f'{trace} has no "assistant" message with text to replay')
    return [
        {
            "token_cost": drafter.config.token_cost,
            "requests": tally.requests,
            "tokens": tally.tokens,
            "steps": tally.steps,
            "tokens_per_step": tally.tokens_per_step,
            "draft_tokens_verified": tally.verified,
            "draft_tokens_accepted": tally.accepted,
            "modelled_speedup": tally.speedup(drafter.config.token_cost),
        }
        for drafter, tally in runs
    ]


def _table(rows: list[dict[str, Any]], config: DraftConfig) -> Table:
    columns = {
        "Token cost": "{token_cost:g}",
        "Tokens per step": "{tokens_per_step:.2f}",
        "Draft tokens verified": "{draft_tokens_verified:,}",
        "Accepted": "{draft_tokens_accepted:,}",
        "Modelled speed-up": "{modelled_speedup:.2f}x",
    }
    table = Table(
        *(Column(header, justify="right") for header in columns),
        title=f"{rows[0]['requests']:,} requests, {rows[0]['tokens']:,} decoded tokens, "
        f"{config.shape}s of up to {config.max_draft_tokens}",
        caption="speed-up = tokens / (steps + token cost x verified): a model, not a timing",
    )
    for row in rows:
        table.add_row(*(cell.format(**row) for cell in columns.values()))
    return table
