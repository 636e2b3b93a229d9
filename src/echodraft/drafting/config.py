"""The drafter's settings."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from echodraft.drafting.model import TOKEN_MASK

MAX_DRAFT_TOKENS = 255
MAX_MEMORY_MB = 1 << 16
MAX_TOKEN_COST = 1024
MAX_VOCAB_SIZE = TOKEN_MASK + 1

Shape = Literal["chain", "tree"]


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    """How a `Drafter` drafts. A value out of range raises `ValueError`.

    Attributes:
        max_draft_tokens: The most tokens in one draft.
        shape: A "chain" is one continuation; a "tree" may hold alternatives.
        token_cost: What verifying one more token adds to a step, as a share of a plain step.
            A draft holds only the tokens that are likely enough to pay for that.
        memory_mb: Size in MiB of the memory that requests share. 0 turns it off.
        vocab_size: Only ids from 0 up to this, exclusive, are drafted. Others, such as
            multimodal placeholders, may still occur in a request.
    """

    max_draft_tokens: int = 8
    shape: Shape = "chain"
    token_cost: float = 0.1
    memory_mb: float = 64
    vocab_size: int = 1_000_000

    def __post_init__(self) -> None:
        check_integer("max_draft_tokens", self.max_draft_tokens, 1, MAX_DRAFT_TOKENS)
        if self.shape not in ("chain", "tree"):
            raise ValueError(f"shape must be 'chain' or 'tree', got {self.shape!r}")
        check_number("token_cost", self.token_cost, MAX_TOKEN_COST)
        check_number("memory_mb", self.memory_mb, MAX_MEMORY_MB)
        check_integer("vocab_size", self.vocab_size, 1, MAX_VOCAB_SIZE)


def check_integer(name: str, value: object, low: int, high: int) -> None:
    """Raise `ValueError` unless `value` is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {value!r}")


def check_number(name: str, value: object, high: float) -> None:
    """Raise `ValueError` unless `value` is a number from 0 to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= high:
        raise ValueError(f"{name} must be a number from 0 to {high}, got {value!r}")
