"""The vendor's packages: every name in them imports, and only the modelled ones can be called."""

import importlib
import importlib.abc
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

_OURS = {f"torch_npu.{path.stem}" for path in Path(__file__).parent.glob("*.py")}
# What SGLang calls while it sets up, with no effect on a result.
_SET_UP = {
    "torchair.get_npu_backend": lambda **_: "eager",
    "torchair.configs.compiler_config.CompilerConfig": SimpleNamespace,
    "torch_npu._C._distributed_c10d.ProcessGroupHCCL": SimpleNamespace(Options=SimpleNamespace),
}
# SGLang sets its sampling verifier to None if this fails to import, as in older vendor builds.
_MISSING = {"tree_speculative_sampling_target_only"}


class Absent(ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        from torch_npu.operations import OPERATIONS

        path = f"{self.__name__}.{name}"
        if name.startswith("__") or name in _MISSING:
            raise AttributeError(name)
        if path.startswith("sgl_kernel_npu.") and name in OPERATIONS:
            return OPERATIONS[name]
        return _SET_UP.get(path) or importlib.import_module(path)

    def __call__(self, *_, **__):
        raise NotImplementedError(f"the pretend Ascend has no model of {self.__name__}")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        package, _, rest = name.partition(".")
        if package == "sgl_kernel" or name.rpartition(".")[2] in _MISSING:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        in_torch_npu = (
            package == "torch_npu" and name not in _OURS and not rest.startswith("dynamo")
        )
        if in_torch_npu or package in ("sgl_kernel_npu", "torchair"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass
