"""The trace arguments that the benchmarks and the fit share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from echodraft.tokenizer import DEFAULT_TOKENIZER, TokenizerError, TokenizerSource
from echodraft.tools.logs.chat import CHATML
from echodraft.tools.logs.report import LogError
from echodraft.tools.logs.turns import Log, Turn


def parse_traces(
    parser: ArgumentParser, arguments: Sequence[str] | None = None
) -> tuple[Namespace, dict[str, list[Turn]]]:
    """The parsed arguments, and each trace's requests by its name."""
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    args = parser.parse_args(arguments)
    paths = {path.name.split(".")[0]: path for path in args.traces}
    if len(paths) < len(args.traces):
        parser.error("two traces have the same name")
    source = TokenizerSource(args.tokenizer)
    try:
        # Bare ChatML, since a model's own template may add a system prompt to the text.
        return args, {name: list(Log(path, source, CHATML).turns()) for name, path in paths.items()}
    except (LogError, TokenizerError) as error:
        parser.error(str(error))


def trace_arguments(args: Namespace) -> list[Path | str]:
    """What `parse_traces` was given, for the record of a run."""
    tokenizer = [] if args.tokenizer == DEFAULT_TOKENIZER else ["--tokenizer", args.tokenizer]
    return [*args.traces, *tokenizer]
