"""The interface between a drafter and a generation loop."""

from collections.abc import Hashable
from typing import Protocol, runtime_checkable

from echodraft.drafting.draft import Draft
from echodraft.drafting.tokens import TokenIds


@runtime_checkable
class DraftProvider(Protocol):
    """What a generation loop needs of a deterministic drafter. `Drafter` is one."""

    def start(self, request_id: Hashable, prompt_ids: TokenIds, /) -> None:
        """Begin a request."""

    def extend(self, request_id: Hashable, committed_ids: TokenIds, /) -> None:
        """Add the tokens that a round committed."""

    def propose(self, request_ids: list[Hashable], /) -> list[Draft]:
        """Draft for each request. A draft may be empty."""

    def finish(self, request_id: Hashable, /) -> None:
        """End a request."""
