"""What the code around the drafter needs of its model, which is `kernels/drafter/model.py`."""

import hashlib
import math

from echodraft.drafting.config import DraftConfig, ServerConfig
from echodraft.drafting.scopes import Throwaway
from echodraft.kernels.drafter.model import PROBABILITY_ONE, SPEEDUP_STEPS, THROWAWAY_BIT, WAYS

__all__ = ["PROBABILITY_ONE", "SPEEDUP_STEPS", "memory_sets", "scope_seed", "throwaway_sets"]


def memory_sets(memory_mb: float) -> int:
    """The sets in a memory of this size. Each takes WAYS entries and one overflow counter."""
    return math.ceil(memory_mb * (1 << 20) / (WAYS * 8 + 4))


def throwaway_sets(config: DraftConfig) -> int:
    """How many of the memory's sets are for throw-away scopes. They are its last."""
    keeps_apart = isinstance(config, ServerConfig) and not config.share
    return memory_sets(config.memory_mb) // 4 if keeps_apart else 0


def scope_seed(scope: str) -> int:
    """The signed 64-bit seed of every hash of a scope's text."""
    digest = hashlib.blake2b(scope.encode(errors="surrogatepass"), digest_size=8).digest()
    seed = int.from_bytes(digest, "little", signed=True) & ~THROWAWAY_BIT
    return seed | THROWAWAY_BIT if isinstance(scope, Throwaway) else seed
