"""Which requests may draft from each other's text."""

import hashlib
import json
from collections.abc import Callable

from echodraft.drafting.model import THROWAWAY_BIT

# A salt that begins so divides the prefix cache, but its requests are treated as if they had none.
# `ab` sends such a salt with each repeat, and a log gives one to a request with only an adapter.
UNSALTED = "echodraft-unsalted-"


class Throwaway(str):
    """The scope of one request, with its choices and its session. No later request will have it.

    Its text goes into a part of the memory that only such scopes use, so that it pushes out no
    tenant's text and no preloaded text.
    """

    __slots__ = ()


def is_tenants_salt(salt: object) -> bool:
    return bool(salt) and not str(salt).startswith(UNSALTED)


def has_lasting_scope(salt: object, share: bool) -> bool:
    """Whether later requests may draft from the text of a request with this salt."""
    return share or is_tenants_salt(salt)


def choose_scope(salt: object, namespace: object, share: bool, owner: Callable[[], str]) -> str:
    """The scope of a request.

    Args:
        salt: Its `cache_salt`, if it has one.
        namespace: Whatever else divides the engine's prefix cache, such as a LoRA adapter.
        share: Whether the requests that have no salt share a scope.
        owner: Returns a name that only the request's own choices and its session have. In a
            server, no client may be able to choose or to guess it.
    """
    if has_lasting_scope(salt, share):
        return json.dumps([salt or "", namespace], default=repr)
    return Throwaway(owner())


def scope_seed(scope: str) -> int:
    """The signed 64-bit seed of every hash of a scope's text."""
    digest = hashlib.blake2b(scope.encode(errors="surrogatepass"), digest_size=8).digest()
    seed = int.from_bytes(digest, "little", signed=True) & ~THROWAWAY_BIT
    return seed | THROWAWAY_BIT if isinstance(scope, Throwaway) else seed
