"""Let SGLang accept NGRAM on an NPU, for the models that can take it."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution


def allow_npu(original: Callable[[Any], None], server_args: Any) -> None:
    """Around SGLang's NGRAM argument handler, all of which holds on an NPU but its allowlist."""
    if resolving_view(server_args).device != "npu":
        original(server_args)
        return
    declare_resolution(server_args, "echodraft", device="cuda")
    try:
        original(server_args)
    finally:
        declare_resolution(server_args, "echodraft", device="npu")


def why_unsupported(model_config: Any) -> str | None:
    """Why NGRAM cannot serve a model on an NPU, if that is so."""
    from sglang.srt.configs.model_config import is_deepseek_v4

    if is_deepseek_v4(model_config.hf_config):
        return "SGLang's NGRAM worker does not allocate the compressed KV of DeepSeek-V4"
    if getattr(model_config.hf_text_config, "ple_layer_ids", None):
        return "Qwen4's per-layer embeddings (PLE) keep a history that NGRAM cannot roll back"
    return None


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
