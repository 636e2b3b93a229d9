"""Start an engine's drafter warm, from ECHODRAFT_MEMORY_FILE."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from echodraft.drafting.memory_file import read_memory_file
from echodraft.drafting.preload import Preload
from echodraft.flags import Flags
from echodraft.plugin.hooks import StartupError
from echodraft.tokenizer import TokenizerSource, fingerprint

if TYPE_CHECKING:  # it imports torch, which `doctor` does without
    from echodraft.plugin.ranks import Ranks


def read_preload(flags: Flags, tokenizer: Callable[[], TokenizerSource]) -> Preload | None:
    """The text in the flag's file, if it is set. Raises `StartupError` unless all is well."""
    if flags.memory_file is None:
        return None
    try:
        memory = read_memory_file(flags.memory_file)
        source = tokenizer()
        # Engines add tokens to their own copy, so it is loaded as `echodraft memory build` does.
        memory.check_tokenizer(flags.memory_file, source.name, fingerprint(source.load()))
    except ValueError as error:
        raise StartupError(
            f"echodraft cannot start warm: {error}. Unset ECHODRAFT_MEMORY_FILE to start cold."
        ) from None
    return memory.preload


def shared_preload(
    flags: Flags, tokenizer: Callable[[], TokenizerSource], ranks: "Ranks"
) -> Preload | None:
    """The first rank's text: ranks that read different files would verify different drafts."""
    return ranks.on_first(read_preload, flags, tokenizer)


def describe_memory(flags: Flags, preload: Preload | None) -> str:
    """For the start-up line."""
    size = f"{flags.memory_mb:g} MiB of memory"
    if preload is not None:
        size += f" with {preload.output_tokens:,} tokens from {flags.memory_file}"
    unsalted = "share their text (ECHODRAFT_SHARE=1)" if flags.share else "are kept apart"
    return f"{size}, requests with no cache_salt {unsalted}"
