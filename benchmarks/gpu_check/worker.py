"""A section's process. It logs each case as it ends, since it may be killed at any time.

A section's module has `plan(options)`, which returns its settings and its cases. A case is a
dictionary that names it, and a function that returns its figures or raises.
"""

import importlib
import json
import sys
import traceback
from functools import partial
from types import ModuleType, SimpleNamespace

from benchmarks.gpu_check.sections import ROOT


def use_the_checkouts_rigs():
    """Some distributions install a package named `tests`, which would hide our folder."""
    sys.modules["tests"] = ModuleType("tests")
    sys.modules["tests"].__path__ = [str(ROOT / "tests")]


def log(path, **message):
    with open(path, "a") as file:
        file.write(json.dumps(message) + "\n")


def run_cases(cases, note):
    import torch

    for name, run in cases:
        try:
            figures = run()
        except torch.OutOfMemoryError:
            note(skipped=name | {"reason": "out of device memory"})
            outcome = "skipped: out of device memory"
        except (Exception, SystemExit):
            note(failed=name | {"error": traceback.format_exc()})
            outcome = f"FAILED\n{traceback.format_exc()}"
        else:
            note(result=name | figures)
            outcome = f"ok {_brief(figures)}"
        print(_brief(name), outcome, flush=True)


def _brief(fields):
    shown = {name: value for name, value in fields.items() if not isinstance(value, list)}
    return " ".join(
        f"{name}={round(value, 2) if isinstance(value, float) else value}"
        for name, value in shown.items()
    )


def main(section, path, arguments):
    note, (toy, vllm) = partial(log, path), json.loads(arguments)
    use_the_checkouts_rigs()
    try:
        from benchmarks.gpu_check.device import open_device

        device, machine = open_device(toy)
        note(machine=machine)
        module = importlib.import_module(f"benchmarks.gpu_check.{section}")
        settings, cases = module.plan(SimpleNamespace(device=device, toy=toy, vllm=vllm))
    except Exception:
        note(failed={"error": traceback.format_exc()})
        return
    note(plan={"settings": settings, "cases": [name for name, _ in cases]})
    run_cases(cases, note)


if __name__ == "__main__":
    main(*sys.argv[1:])
