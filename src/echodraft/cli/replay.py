"""`echodraft replay`: will this help my traffic?"""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Column, Table

from echodraft import DraftConfig
from echodraft.cli import common
from echodraft.drafting.config import Shape
from echodraft.drafting.memory_file import read_memory_file
from echodraft.flags import read_flags
from echodraft.logs.json_stream import MAX_RECORD_MB
from echodraft.replay.simulate import TOKEN_COSTS, Tally, describe_load
from echodraft.tokenizer import fingerprint

if TYPE_CHECKING:
    from echodraft.replay.study import Study

EXAMPLES = common.examples(
    "echodraft replay chats.jsonl.gz --tokenizer Qwen/Qwen3-8B",
    "echodraft replay chats.json --concurrency 32 --shape tree --plot gain.png",
    "echodraft replay today.jsonl --memory yesterday.safetensors --json",
)
_LITTLE_GAIN = 1.05


def replay(
    path: common.LogArgument,
    tokenizer: common.TokenizerOption = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests that decode together.")] = 1,
    shape: Annotated[
        Shape, typer.Option(help="vLLM and Ascend verify chains; SGLang on a GPU, trees.")
    ] = DraftConfig.shape,
    max_draft_tokens: Annotated[
        int, typer.Option(help="The most tokens in one draft, for every drafter.")
    ] = DraftConfig.max_draft_tokens,
    token_cost: Annotated[
        list[float] | None,
        typer.Option(
            help="What one more verified token adds to a step, as a share of it. May be repeated.",
            show_default=", ".join(map(str, TOKEN_COSTS)),
        ),
    ] = None,
    memory: Annotated[
        Path | None,
        typer.Option(help="Start warm, from this file.", show_default="ECHODRAFT_MEMORY_FILE"),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the comparison into a .png, .svg or .pdf file.")
    ] = None,
    as_json: common.JsonOption = False,
    trust_remote_code: common.TrustOption = False,
    chat_template: common.TemplateOption = None,
    max_record_mb: common.RecordSizeOption = MAX_RECORD_MB,
    skip_bad: common.SkipBadOption = False,
) -> None:
    """Estimate the gain on your own traffic, from a log. It needs no GPU and no engine."""
    from echodraft.replay.study import run_study

    with common.exit_on(ValueError):
        flags = read_flags()
        config = DraftConfig(
            max_draft_tokens=max_draft_tokens, shape=shape, memory_mb=flags.memory_mb
        )
        log = common.open_log(
            path, tokenizer, trust_remote_code, chat_template, max_record_mb, skip_bad
        )
        draw = _plotter(plot, path) if plot else None
        memory, preload = memory or flags.memory_file, None
        if memory:
            if not config.memory_mb:
                raise ValueError("--memory needs a memory to load into: ECHODRAFT_MEMORY_MB is 0")
            file = read_memory_file(memory)
            file.check_tokenizer(memory, log.source.name, fingerprint(log.tokenizer))
            preload = file.preload
        with common.progress_bar("Replaying") as advance:
            costs = token_cost or TOKEN_COSTS
            study = run_study(log.turns(advance), config, costs, concurrency, preload)

    notes = log.notes
    if log.has_text and not tokenizer:
        notes.insert(0, f"Tokenised as {log.source.name}. Name your model with --tokenizer.")
    if study.by_length[study.recommended_length] < _LITTLE_GAIN:
        notes.append("This traffic repeats too little for n-gram speculation to gain much.")
    model = tokenizer if tokenizer and not Path(tokenizer).is_file() else "MODEL"
    launch = _launch_lines(model, study.recommended_length, memory)
    if as_json:
        common.print_json(_as_json(study) | {"launch": launch, "notes": notes})
    else:
        _print(study, launch)
        common.print_notes(notes)
    if draw:
        with common.exit_on(OSError):
            draw(study)


def _plotter(path: Path, log: Path) -> Callable[["Study"], None]:
    try:
        from echodraft.replay.plot import FORMATS, plot
    except ModuleNotFoundError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix.lower().removeprefix(".") not in FORMATS:
        raise ValueError(f"--plot takes a file name that ends in .png, .svg or .pdf, got {path}")
    common.check_output_path(path, log)
    return lambda study: plot(study, f"{log.name}: {_describe(study)}", path)


def _launch_lines(model: str, length: int, memory: Path | None) -> dict[str, str]:
    flags = f"ECHODRAFT_MEMORY_FILE={shlex.quote(str(memory))} " if memory else ""
    config = json.dumps({"method": "echodraft", "num_speculative_tokens": length})
    return {
        # SGLang's number counts the last committed token too.
        "sglang": f"{flags}python -m sglang.launch_server --model-path {shlex.quote(model)} "
        f"--speculative-algorithm NGRAM --speculative-num-draft-tokens {length + 1}",
        "vllm": flags + shlex.join(["vllm", "serve", model, "--speculative-config", config]),
    }


def _figures(tally: Tally, token_cost: float) -> dict[str, float]:
    return {
        "token_cost": token_cost,
        "requests": tally.requests,
        "tokens": tally.tokens,
        "steps": tally.steps,
        "tokens_per_step": tally.tokens_per_step,
        "draft_tokens_verified": tally.verified,
        "draft_tokens_accepted": tally.accepted,
        "wasted_share": tally.wasted,
        "modelled_speedup": tally.speedup(token_cost),
    }


def _as_json(study: "Study") -> dict[str, Any]:
    return {
        "results": [_figures(tally, cost) for cost, tally in study.ours.items()],
        "stock": {
            name: [_figures(tally, cost) for cost in study.ours]
            for name, tally in study.stock.items()
        },
        "recommended_draft_tokens": study.recommended_length,
        "speedup_by_draft_tokens": study.by_length,
    }


def _describe(study: "Study") -> str:
    tally = study.ours[study.length_cost]
    return (
        f"{tally.requests:,} requests, {tally.tokens:,} decoded tokens, "
        f"{study.config.shape}s of up to {study.config.max_draft_tokens}"
    )


def _print(study: "Study", launch: dict[str, str]) -> None:
    speedups = Table(
        "Modelled speed-up at load",
        *(Column(describe_load(cost).replace(" ", "\n"), justify="right") for cost in study.ours),
        title=_describe(study),
        caption="A model, not a timing: tokens / (steps + token cost x verified).",
    )
    for name, values in study.speedups().items():
        speedups.add_row(name, *(f"{value:.2f}x" for value in values))
    headers = "Tokens\nper step", "Draft tokens\nverified", "Accepted", "Wasted"
    work = Table("Drafter", *(Column(header, justify="right") for header in headers))
    ours = {f"echodraft, {describe_load(cost)}": tally for cost, tally in study.ours.items()}
    for name, tally in (ours | study.stock).items():
        counts = f"{tally.verified:,}", f"{tally.accepted:,}"
        work.add_row(name, f"{tally.tokens_per_step:.2f}", *counts, f"{tally.wasted:.0%}")
    common.output().print(speedups, work)

    lengths = ", ".join(f"{gain:.2f}x with {length}" for length, gain in study.by_length.items())
    typer.echo(f"Recommended draft length: {study.recommended_length} ({lengths}). Launch with:")
    for line in launch.values():
        typer.echo(f"  {line}")
