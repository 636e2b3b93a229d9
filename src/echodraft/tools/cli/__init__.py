"""The `echodraft` command."""

import os
from typing import Annotated

import typer

import echodraft
from echodraft.tools.cli import ab, demo, doctor, memory, replay, servers

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=servers.Command, epilog=demo.EXAMPLES)(demo.demo)
app.command(epilog=replay.EXAMPLES)(replay.replay)
app.command(epilog=doctor.EXAMPLES)(doctor.doctor)
app.command(cls=servers.Command, epilog=ab.EXAMPLES)(ab.ab)
app.add_typer(memory.app, name="memory")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(echodraft.__version__)
        raise typer.Exit


@app.callback()
def _describe(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Lossless n-gram speculative decoding for inference engines."""
    # Or Transformers would warn that torch is absent, which no command needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
