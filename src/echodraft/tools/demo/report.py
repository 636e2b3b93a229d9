"""The demo's result. It is meant to be posted, so it has no secret, path or text of the user's."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import echodraft
from echodraft.flags import settings
from echodraft.plugin.releases import installed_version
from echodraft.tools.ab.experiment import Runs
from echodraft.tools.ab.launch import FlagSet
from echodraft.tools.ab.redaction import HIDDEN, Redactor
from echodraft.tools.ab.summary import figures_of, ratio_of
from echodraft.tools.demo import REPORT_FORMAT
from echodraft.tools.demo.engines import OURS, Engine

SPEED = "tokens_per_second"

_LIBRARIES = "torch", "torch-npu", "triton", "triton-ascend", "flashinfer-python", "transformers"
_DEVICE_NAME = "import sys, torch; print(torch.get_device_module(sys.argv[1]).get_device_name())"
# Both engines end a log line's prefix with a bracket. The periodic counts are left out.
_OUR_LINE = re.compile(r"\] (echodraft(?!: \d+ steps,)[: ].*|[^\]\n]*\bthe self-check\b.*)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PATH = re.compile(r"""(?<![\w/])[~.]*/[^\s,;'"]+""")
_OPTION = re.compile(r"--?[a-z][\w.-]*")
_NUMBER = re.compile(r"-?[\d.]+[kKmMgG]?")
_TAKES_A_CHOICE = re.compile(r"(dtype|backend|quantization|device|format)$")


def describe_setup(
    engine: Engine, model: str, arguments: Sequence[str], ours: FlagSet, log: str, secrets: Redactor
) -> dict[str, Any]:
    """`log` is that of echodraft's server."""
    flags = [each for each in settings(os.environ | ours.environment) if each.source != "default"]
    is_local = os.path.exists(model) or "://" in model
    paths = [str(each.value) for each in flags if isinstance(each.value, Path)] + [model] * is_local

    def hide(text: str) -> str:
        for path in sorted(paths, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(path)}(?!\w)", HIDDEN, text)
        return _PATH.sub(HIDDEN, secrets.hide(text))

    libraries = {name: version for name in _LIBRARIES if (version := installed_version(name))}
    return {
        "format": REPORT_FORMAT,
        "versions": {"echodraft": echodraft.__version__, engine.name: engine.version}
        | {"python": platform.python_version(), **libraries},
        "engine": engine.name,
        "device": {"type": engine.device, "name": _device_name(engine.device)},
        "model": "a local model" if is_local else hide(model),
        "arguments": [*map(hide, _public_words(arguments))],
        "echodraft_arguments": [*map(hide, _public_words(ours.arguments))],
        "flags": {f.name: HIDDEN if isinstance(f.value, Path) else f.text for f in flags},
        "start_up": [*dict.fromkeys(map(hide, _OUR_LINE.findall(_COLOUR.sub("", log))))],
    }


def describe_speed(runs: Runs) -> dict[str, Any]:
    """`ab`'s figures, and in each group echodraft's throughput over the fastest stock setting's."""
    figures, leads = figures_of(runs, None), {}
    for name, servers in runs.items():
        _, *stock, _ = servers
        best = max((figures["groups"][name][each][SPEED]["median"], each) for each in stock)[1]
        leads[name] = {"server": best, "ratio": ratio_of(SPEED, servers[OURS], servers[best])}
    return figures | {"over_best_stock": leads}


def _public_words(arguments: Sequence[str]) -> Iterator[str]:
    """The options, and of their values only numbers and such choices as a dtype."""
    option = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if _OPTION.fullmatch(name):
            yield (option := name)
            if not equals:
                continue
        else:
            value = argument
        is_choice = _TAKES_A_CHOICE.search(option) and re.fullmatch(r"[\w-]+", value)
        yield value if is_choice or _NUMBER.fullmatch(value) else HIDDEN


def _device_name(device: str) -> str:
    """torch is asked in another process, so that this one holds no device memory."""
    if device == "cpu":
        return platform.machine()
    command = sys.executable, "-P", "-c", _DEVICE_NAME, device
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return done.stdout.splitlines()[-1] if done.returncode == 0 else "unknown"
