"""What the code around the drafter needs of its model, which is `kernels/drafter/model.py`."""

import hashlib
import math

from echodraft.kernels.drafter.model import PROBABILITY_ONE, SPEEDUP_STEPS, WAYS

__all__ = ["PROBABILITY_ONE", "SPEEDUP_STEPS", "memory_sets", "scope_seed"]


def memory_sets(memory_mb: float) -> int:
    """The sets in a memory of this size. Each takes WAYS entries and one overflow counter."""
    return math.ceil(memory_mb * (1 << 20) / (WAYS * 8 + 4))


def scope_seed(scope: str) -> int:
    """The signed 64-bit seed of every hash of a scope's text."""
    digest = hashlib.blake2b(scope.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
