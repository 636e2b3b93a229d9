"""Go through a plugin's start-up with no model, and write down what became of each hook.

`echodraft doctor` runs this in a process of its own, since importing an engine may print, hang on
to a device or crash: `python -m echodraft.plugin.probe ENGINE REPORT`.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from echodraft import DraftConfig, Drafter
from echodraft.flags import read_flags, settings
from echodraft.plugin.declarations import declared_hooks
from echodraft.plugin.hooks import OUTCOMES, Hook


def _describe(hook: Hook, off: set[str], finished: bool) -> dict[str, Any]:
    if hook in OUTCOMES:
        state = OUTCOMES[hook]
    elif off & {"ECHODRAFT", hook.flag}:
        state = "off"
    else:
        state = "not needed" if finished else "not reached"
    return {
        "target": hook.target,
        "state": state,
        "reason": hook.reason,
        "flag": hook.flag,
        "retired_by": hook.retired_by,
        "patch": hook.patch and hook.patch.name,
    }


def _draft_once(backend: str) -> None:
    drafter = Drafter(DraftConfig(memory_mb=1), backend)
    drafter.start(0, [1, 2, 3] * 4)
    drafter.extend(0, [1])
    if drafter.propose([0])[0].tokens[:2] != [2, 3]:
        raise RuntimeError(f"the {backend} backend drafts wrongly")


def probe(engine: str) -> dict[str, Any]:
    report: dict[str, Any] = {"device": None, "backend": None, "error": None}
    try:
        plugin = import_module(f"echodraft.plugin.{engine}.probe")
        report["device"] = plugin.find_device()
        if read_flags().enabled:
            report["backend"] = plugin.start_up(report["device"])
        if report["backend"]:
            _draft_once(report["backend"])
    except (Exception, SystemExit) as error:
        report["error"] = str(error) or repr(error)
    off = {setting.name for setting in settings() if not setting.value}
    hooks = [_describe(hook, off, not report["error"]) for hook in declared_hooks(engine)]
    return report | {"hooks": hooks}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(probe(sys.argv[1])))
