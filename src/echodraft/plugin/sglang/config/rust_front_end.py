"""Refuse the parsers of SGLang's Rust front end that need one token a step.

That front end makes its deltas and parses them in Rust, where `streams` cannot replay them.
"""

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_serving

from echodraft.plugin.hooks import StartupError

# With several tokens in a delta, these lose calls or text around them.
NEED_SINGLE_TOKENS = ("glm47", "llama3", "pythonic")


def check_parser() -> None:
    """Call this once the configuration is published, when `auto` has become a parser's name."""
    parser = get_serving().tool_call_parser
    if envs.SGLANG_RUST_SERVER.get() and parser in NEED_SINGLE_TOKENS:
        raise StartupError(
            f"echodraft cannot draft for the Rust front end with --tool-call-parser {parser}: "
            "that parser loses calls or text when a step accepts several tokens. Unset "
            "SGLANG_RUST_SERVER to use the Python front end, or serve without speculation."
        )
