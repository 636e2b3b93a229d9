"""Every environment flag, declared once."""

import difflib
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from echodraft.drafting.config import MAX_MEMORY_MB, MAX_TOKEN_COST, DraftConfig, check_number

logger = logging.getLogger(__name__)

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_BACKENDS = {"auto": None, "host": "host", "triton": "triton"}
_TILES = {str(size): size for size in (0, 32, 64, 128)}


class FlagError(ValueError):
    """A flag has a value that it does not take."""


def _flag(name: str, default: object, parse: Callable[[str], object], takes: str) -> Any:
    """`parse` gets the value in lower case, and raises `KeyError` or `ValueError` on a bad one."""
    return field(default=default, metadata={"name": name, "parse": parse, "takes": takes})


def _switch(name: str, default: bool = True) -> Any:
    return _flag(name, default, _BOOLEANS.__getitem__, "1/0, true/false, yes/no or on/off")


def _number(text: str, high: float) -> float:
    check_number("value", float(text), high)
    return float(text)


@dataclass(frozen=True)
class Flags:
    """The flags' values. `None` stands for "auto"."""

    enabled: bool = _switch("ECHODRAFT")
    drafter: bool = _switch("ECHODRAFT_DRAFTER")
    trim: bool = _switch("ECHODRAFT_TRIM")
    npu: bool = _switch("ECHODRAFT_NPU")
    sampling: bool = _switch("ECHODRAFT_SAMPLING")
    backend: str | None = _flag(
        "ECHODRAFT_BACKEND", None, _BACKENDS.__getitem__, "auto, host or triton"
    )
    token_cost: float | None = _flag(
        "ECHODRAFT_TOKEN_COST",
        None,
        lambda text: None if text == "auto" else _number(text, MAX_TOKEN_COST),
        f"auto or a number from 0 to {MAX_TOKEN_COST}",
    )
    memory_mb: float = _flag(
        "ECHODRAFT_MEMORY_MB",
        DraftConfig.memory_mb,
        lambda text: _number(text, MAX_MEMORY_MB),
        f"a number from 0 to {MAX_MEMORY_MB}",
    )
    kda_parallel_gates: bool = _switch("SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES", default=False)
    kda_value_block_size: int = _flag(
        "SGLANG_NPU_KDA_VERIFY_VALUE_BLOCK_SIZE", 0, _TILES.__getitem__, "0, 32, 64 or 128"
    )


_DECLARED = {declared.metadata["name"]: declared for declared in fields(Flags)}


def read_flags(environ: Mapping[str, str] = os.environ) -> Flags:
    """Parse the flags. An empty one has its default.

    `ECHODRAFT=0` is the way out of any trouble, so with it the other flags are not read.
    """
    values = {}
    for name, declared in _DECLARED.items():
        text = environ.get(name, "").strip()
        if not text:
            continue
        try:
            values[declared.name] = declared.metadata["parse"](text.lower())
        except (KeyError, ValueError):
            takes = declared.metadata["takes"]
            raise FlagError(f"{name}={text!r} is not valid: it takes {takes}") from None
        if values.get("enabled") is False:
            break
    return Flags(**values)


def warn_of_unknown_flags(environ: Mapping[str, str] = os.environ) -> None:
    """Log each `ECHODRAFT_*` name that is not a flag, with the nearest that is."""
    for name in sorted(environ):
        if name.startswith("ECHODRAFT_") and name not in _DECLARED:
            [nearest] = difflib.get_close_matches(name, _DECLARED, n=1, cutoff=0)
            logger.warning("%s is not an echodraft flag. Did you mean %s?", name, nearest)
