"""The `echodraft` command."""

import typer

from echodraft.cli.replay import replay

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(replay)


@app.callback()
def _describe() -> None:
    """Lossless n-gram speculative decoding for inference engines."""
