"""Which of SGLang's speculative algorithms echodraft has a part in."""

from echodraft.flags import read_flags

HEADS = "EAGLE", "EAGLE3", "NEXTN"


def is_ngram(algorithm: str | None) -> bool:
    return (algorithm or "").upper() == "NGRAM"


def is_joint(algorithm: str | None) -> bool:
    return (algorithm or "").upper() in HEADS and read_flags().joint


def is_ours(algorithm: str | None) -> bool:
    """Whether we answer for its responses, whoever drafts."""
    return is_ngram(algorithm) or is_joint(algorithm)


def we_draft(algorithm: str | None) -> bool:
    return is_joint(algorithm) or (is_ngram(algorithm) and read_flags().drafter)
