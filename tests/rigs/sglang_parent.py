"""What the fork server does once, so that none of the schedulers and servers that it forks has to.

It loads no plugin. Each child does that itself, with its own flags and rig features.
"""

import atexit
import gc
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

_MODULES = (
    "sglang.launch_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.registry",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.arg_groups.pipeline",
    "pytest",
)


def _load_the_compiled_drafter():
    from echodraft import Drafter

    Drafter()


def _index_the_modules():
    """For each hook, SGLang searches all modules for other names of the function that it wraps.

    In a fork, that copies most of the parent's pages. So the search is shown only the modules that
    had the function before the fork, and those that were imported since.
    """
    from sglang.srt.plugins import hook_registry

    propagate, indexed, holders = hook_registry._propagate_patch, set(sys.modules), {}
    for name, module in list(sys.modules.items()):
        for value in filter(callable, getattr(module, "__dict__", {}).values()):
            holders.setdefault(id(value), (value, []))[1].append(name)

    def propagate_by_the_index(original, wrapped, owner):
        is_indexed = id(original) in holders
        if not (is_indexed or isinstance(owner, type) or owner.__name__ not in indexed):
            return propagate(original, wrapped, owner)  # it was put there after the fork
        names = *(holders[id(original)][1] if is_indexed else ()), *(sys.modules.keys() - indexed)
        modules = {name: sys.modules.get(name) for name in names}
        with mock.patch.object(hook_registry, "sys", SimpleNamespace(modules=modules)):
            return propagate(original, wrapped, owner)

    hook_registry._propagate_patch = propagate_by_the_index


gc.set_threshold(100_000)  # imports make many objects and little garbage
for _name in _MODULES:
    importlib.import_module(_name)
_load_the_compiled_drafter()
_index_the_modules()
gc.freeze()  # or each child's collector would walk and copy the pages that they share
# SGLang asks at each capture whether anything is frozen, and counting walks those pages too.
gc.get_freeze_count = lambda frozen=gc.get_freeze_count(): frozen  # noqa: B008
atexit.register(os._exit, 0)  # or Triton's bindings report the frozen objects as leaks
