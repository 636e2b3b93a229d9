"""The trace arguments that the benchmarks share."""

from pathlib import Path

from echodraft.logs.chat import CHATML
from echodraft.logs.turns import Log
from echodraft.tokenizer import DEFAULT_TOKENIZER, TokenizerSource


def parse_traces(parser):
    """The parsed arguments, and each trace's requests by its name."""
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    args = parser.parse_args()
    # Bare ChatML, since a model's own template may add a system prompt to the text.
    logs = [Log(path, TokenizerSource(args.tokenizer), CHATML) for path in args.traces]
    return args, {log.path.name.split(".")[0]: list(log.turns()) for log in logs}
