"""Let SGLang's Triton kernels commit a recurrent state on a CPU, in the interpreter.

Their launchers refuse a destination that is not on an accelerator.
"""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from sglang_cpu_rig import fast_interpreter  # noqa: F401 (these kernels run in every step)


class OnAccelerator(torch.Tensor):
    is_cuda = True


def scatter(original, dst, *args, **kwargs):
    return original(dst.as_subclass(OnAccelerator), *args, **kwargs)


for name in "fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask":
    target = f"sglang.kernels.ops.mamba.mamba_state_scatter_triton.{name}"
    HookRegistry.register(target, scatter, HookType.AROUND)


def _with_boolean_mask(access, index):
    """The interpreter leaves `tensor & True` as integers, and then refuses those as a mask."""

    def cast(builder, *args):
        mask = TensorHandle(args[index].data.astype(bool), args[index].dtype)
        return access(builder, *args[:index], mask, *args[index + 1 :])

    return cast


InterpreterBuilder.create_masked_load = _with_boolean_mask(InterpreterBuilder.create_masked_load, 1)
InterpreterBuilder.create_masked_store = _with_boolean_mask(
    InterpreterBuilder.create_masked_store, 2
)
