"""Find the installed engine, and say how to start each of the servers that are compared."""

import json
import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from echodraft.plugin.doctor import diagnose
from echodraft.plugin.releases import SUPPORTED, installed_version
from echodraft.tools.ab.launch import FlagSet, option_value

# Small enough for any GPU, open to all, and good enough to do what the requests ask.
DEFAULT_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
PLAIN, OURS = "plain", "echodraft"

_HOST = "127.0.0.1"
# Without these, an engine's processes listen on the machine's network address, or report usage.
_PRIVATE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": _HOST,
    "VLLM_HOST_IP": _HOST,
    "VLLM_NO_USAGE_STATS": "1",
}
_OFF = {"ECHODRAFT": "0"}
_NGRAM = ["--speculative-algorithm", "NGRAM"]


class EngineName(StrEnum):
    """In the order of preference."""

    VLLM = "vllm"
    SGLANG = "sglang"


class Engine(NamedTuple):
    name: str
    version: str
    device: str  # its type, such as "cuda"
    warnings: Sequence[str] = ()


class Lineup(NamedTuple):
    """The servers to compare.

    Attributes:
        optional: The stock settings that some devices and attention backends refuse.
        stock_note: Which stock method runs, for the reader of the result.
    """

    command: list[str]
    servers: list[FlagSet]  # plain decoding first, and echodraft last
    optional: list[str]
    stock_note: str


def installed_engines(asked: EngineName | None) -> list[str]:
    """Those to choose from. Raises `ValueError` if there is none."""
    wanted = [asked.value] if asked else [each.value for each in EngineName]
    if installed := [name for name in wanted if installed_version(name)]:
        return installed
    commands = " or ".join(f"`pip install '{name}{SUPPORTED[name]}'`" for name in wanted)
    raise ValueError(
        f"the demo needs {asked or 'an engine'}, which is not installed for {sys.executable}. "
        f"Run {commands}. `echodraft replay` needs no engine."
    )


def find_engine(names: Sequence[str]) -> Engine:
    """The first of these in which `doctor` sees echodraft draft. Raises `ValueError`."""
    report = diagnose(None)
    findings = report["problems"] + report["warnings"]
    found = {each["name"]: each for each in report["engines"]}
    for name in names:
        if found[name]["backend"]:
            return Engine(name, found[name]["version"], found[name]["device"], findings)
    cause = f"echodraft would not draft in {' or '.join(names)}, as `echodraft doctor` shows."
    raise ValueError(" ".join([cause, *findings]))


def check_arguments(arguments: Sequence[str], sets: Sequence[FlagSet]) -> None:
    """Raises `ValueError` for what would spoil the comparison, or open a server to others."""
    for word in arguments:
        if (option := word.partition("=")[0]).startswith(("--spec", "-sc")):
            raise ValueError(
                f"{option} after -- would reach plain decoding too. Put it in --ours or --stock"
            )
    for words in arguments, *(each.arguments for each in sets):
        if option_value(words, "--host") not in (None, _HOST):
            raise ValueError(f"the demo's servers stay on {_HOST}, so leave out --host")
    names = [PLAIN, *(each.name for each in sets)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two servers are named {twice[0]!r}. Give --stock another label")


def line_up(
    engine: Engine, model: str, arguments: Sequence[str], stock: Sequence[FlagSet], ours: FlagSet
) -> Lineup:
    """`stock` replaces the built-in stock settings, and `ours` adds to echodraft's."""
    if engine.name == EngineName.VLLM:
        start, speculate = ["vllm.entrypoints.cli.main", "serve"], _vllm_config(method="echodraft")
    else:
        start, speculate = ["sglang.launch_server", "--model-path"], _NGRAM
    built_in, note = _stock_settings(engine)
    if stock:
        switch = built_in[0].environment
        stock = [each._replace(environment=switch | each.environment) for each in stock]
        note = f"The stock settings are those of --stock: {', '.join(s.name for s in stock)}."
    servers = (
        FlagSet(PLAIN, _OFF, []),
        *(stock or built_in),
        ours._replace(arguments=speculate + ours.arguments),
    )
    # An engine runs tools that were installed beside it, also if its environment is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    shared = _PRIVATE | {"PATH": path}
    return Lineup(
        # -P, or a checkout of the engine in the working folder could hide the installed one.
        [sys.executable, "-P", "-m", *start, model, *arguments],
        [
            FlagSet(name, shared | environment, [*words, "--host", _HOST])
            for name, environment, words in servers
        ],
        [] if stock else [each.name for each in built_in[1:]],
        note,
    )


def _stock_settings(engine: Engine) -> tuple[list[FlagSet], str]:
    """No one draft length is best at every load, so a stock method gets a short and a long one."""
    if engine.name == EngineName.VLLM:
        short = _vllm_config(method="suffix", num_speculative_tokens=8)
        long = _vllm_config(
            method="suffix", num_speculative_tokens=32, enable_adaptive_verification=True
        )
        return [FlagSet("suffix 8", _OFF, short), FlagSet("suffix 32", _OFF, long)], (
            "The stock method is vLLM's own `suffix`, with 8 draft tokens, and with up to 32 under "
            "adaptive verification."
        )
    if engine.device == "npu":
        return [FlagSet("stock drafter", {"ECHODRAFT_DRAFTER": "0"}, _NGRAM)], (
            "Stock NGRAM does not start on Ascend. The stock drafter is SGLang's own, on "
            "echodraft's port of NGRAM (ECHODRAFT_DRAFTER=0)."
        )
    widths = [
        FlagSet(f"NGRAM {width}", _OFF, [*_NGRAM, "--speculative-num-draft-tokens", width])
        for width in ("12", "32")
    ]
    return widths, "The stock method is SGLang's NGRAM, at its default width of 12 and at 32."


def _vllm_config(**settings: object) -> list[str]:
    return ["--speculative-config", json.dumps(settings)]
