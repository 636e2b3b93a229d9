"""Lossless n-gram speculative decoding for inference engines.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from echodraft.drafting.config import DraftConfig
from echodraft.drafting.draft import Draft
from echodraft.drafting.drafter import Drafter

__all__ = ["Draft", "DraftConfig", "Drafter"]
