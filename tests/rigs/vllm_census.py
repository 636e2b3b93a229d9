"""A `worker_extension_cls` that tells what echodraft has done to vLLM in the worker's process."""

import inspect
import json
import sys


def _modules(package):
    return {name: module for name, module in [*sys.modules.items()] if name.startswith(package)}


def _classes(module):
    members = [*vars(module).values()]
    return [
        each for each in members if inspect.isclass(each) and each.__module__ == module.__name__
    ]


def _is_echodrafts(member):
    function = getattr(member, "__func__", None) if type(member) is classmethod else member
    return inspect.isfunction(function) and "/echodraft/plugin/" in function.__code__.co_filename


class Census:
    def take_census(self):
        from echodraft.plugin.hooks import OUTCOMES

        owners = _modules("vllm.")
        for name, module in [*owners.items()]:
            owners |= {f"{name}.{cls.__name__}": cls for cls in _classes(module)}
        ours = _modules("echodraft.plugin.vllm")
        bases = (base for each in ours.values() for cls in _classes(each) for base in cls.__bases__)
        found = {
            "hooks": [hook.target for hook in OUTCOMES],
            "patched": [
                f"{owner_name}.{name}"
                for owner_name, owner in owners.items()
                for name, member in [*vars(owner).items()]
                if _is_echodrafts(member)
            ],
            "subclassed": sorted({b.__name__ for b in bases if b.__module__.startswith("vllm.")}),
            "modules": [*ours],
        }
        return json.dumps(found)
