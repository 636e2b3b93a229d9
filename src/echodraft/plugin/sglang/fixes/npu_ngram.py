"""Let SGLang accept NGRAM on an NPU, and import its NGRAM worker there."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.server_args import ServerArgs

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch("sglang/npu-ngram", "sglang.srt.arg_groups.speculative_hook:_handle_ngram_npu")


@hook(
    "sglang.srt.arg_groups.speculative_hook._handle_ngram",
    flag="ECHODRAFT_NPU",
    retired_by="allowing NGRAM on the NPU",
    patch=PATCH,
)
def allow_npu(original: Callable[[ServerArgs], None], server_args: ServerArgs) -> None:
    """NGRAM's list of devices lacks the NPU. The rest of its argument handler holds there."""
    if resolving_view(server_args).device != "npu":
        original(server_args)
        return
    declare_resolution(server_args, "echodraft", device="cuda")
    try:
        original(server_args)
    finally:
        declare_resolution(server_args, "echodraft", device="npu")


def import_tree_reconstruction() -> None:
    """Import SGLang's module with the host fallback in the place of `sgl_kernel`'s operation.

    The module asks for `sgl_kernel` as it loads, which no hook can reach.
    """
    from echodraft.platforms.ascend.tree import reconstruct_indices_from_tree_mask

    name = "sgl_kernel.speculative"
    lent = ModuleType(name)
    vars(lent)["reconstruct_indices_from_tree_mask"] = reconstruct_indices_from_tree_mask
    owned = sys.modules.get(name)
    sys.modules[name] = lent
    try:
        importlib.import_module("sglang.kernels.ops.speculative.reconstruct_tree")
    finally:
        del sys.modules[name]
        if owned is not None:
            sys.modules[name] = owned
