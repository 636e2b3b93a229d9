"""The hooks into Triton, which every server on an NPU gets, whatever its engine."""

from echodraft.plugin.hooks import Hook
from echodraft.plugin.patches import Patch


def libdevice_hooks(patch: Patch | None = None) -> tuple[Hook, ...]:
    """`patch` is the one with which an engine makes the repair itself."""
    return tuple(
        Hook(
            target=f"triton.compiler.code_generator.CodeGenerator.{method}",
            replacement="echodraft.platforms.ascend.libdevice:resolve_function",
            reason="on Ascend, Triton's generic libdevice functions return None",
            flag="ECHODRAFT_NPU",
            retired_by="a module map for libdevice in triton-ascend's backend",
            patch=patch,
        )
        for method in ("visit_Attribute", "visit_Name")
    )
