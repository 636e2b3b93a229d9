"""What the commands share: options, output, progress and exit codes."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from echodraft.logs.turns import Log
from echodraft.tokenizer import DEFAULT_TOKENIZER, TokenizerSource


class ExitCode(IntEnum):
    FINDING = 1  # the command ran, and what it checked is not well
    BAD_INPUT = 2
    SERVER_FAILED = 3


_READING = "Reading the log"

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for a program to read.")]
LogArgument = Annotated[
    Path,
    typer.Argument(
        metavar="LOG",
        help="JSON Lines or a JSON array, gzipped or not: OpenAI messages, request and response "
        "pairs, ShareGPT, prompt and completion, or token ids.",
    ),
]
TokenizerOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The model that you serve: a Hugging Face name, a folder or a tokenizer.json.",
        show_default=DEFAULT_TOKENIZER,
    ),
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the tokenizer run its own code.")
]
TemplateOption = Annotated[
    Path | None,
    typer.Option(help="A Jinja file to use in place of the model's.", rich_help_panel=_READING),
]
RecordSizeOption = Annotated[
    float, typer.Option(min=0, help="Refuse a larger record.", rich_help_panel=_READING)
]
SkipBadOption = Annotated[
    bool,
    typer.Option(
        "--skip-bad", help="Count bad records and read on past them.", rich_help_panel=_READING
    ),
]


def examples(*commands: str, exits: str = "2 bad input") -> str:
    """The text that closes a command's help."""
    codes = f"Exit codes: 0 success, {exits}."
    return "\n\n".join(["Examples:", *commands, codes])


def output() -> Console:
    """Text from logs and servers is printed as it is, never read as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_notes(notes: list[str]) -> None:
    for note in notes:
        typer.echo(f"Note: {note}")


@contextmanager
def exit_on(kind: type[Exception], code: ExitCode = ExitCode.BAD_INPUT) -> Iterator[None]:
    try:
        yield
    except kind as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(code) from None


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """Yields a function that takes the share done, and optionally a new title."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=None)

        def update(share: float, title: str | None = None) -> None:
            progress.update(task, total=1, completed=share, description=title)

        yield update


def open_log(
    path: Path,
    tokenizer: str | None,
    trust_remote_code: bool,
    chat_template: Path | None,
    max_record_mb: float,
    skip_bad: bool,
) -> Log:
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    try:
        template = chat_template.read_text("utf-8-sig") if chat_template else None
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the chat template {chat_template}: {error}") from None
    source = TokenizerSource(tokenizer or DEFAULT_TOKENIZER, None, trust_remote_code)
    return Log(path, source, template, max_record_mb, skip_bad)


def check_output_path(path: Path, log: Path) -> None:
    """Called before the long work, so that it is not lost."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and path.samefile(log):
        raise ValueError(f"cannot write {path}: it is the log")
