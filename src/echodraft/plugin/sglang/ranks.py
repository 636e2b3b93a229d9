"""Which of SGLang's ranks must agree on flags, drafts, shapes and draws."""

from sglang.srt.runtime_context import get_parallel

from echodraft.plugin.ranks import Ranks


def model_ranks() -> Ranks:
    """The ranks that serve the same requests."""
    return Ranks(get_parallel().tp_group)
