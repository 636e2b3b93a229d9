"""The rule by which a speculative round accepts drafts without changing the output distribution.

The names in `__all__` are public.
"""

from echodraft.verify.provider import DraftProvider
from echodraft.verify.rule import Round, decide

__all__ = ["DraftProvider", "Round", "decide"]
