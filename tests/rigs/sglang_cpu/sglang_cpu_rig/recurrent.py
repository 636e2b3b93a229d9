"""Let SGLang's Triton kernels commit a recurrent state on a CPU, in the interpreter.

Their launchers refuse a destination that is not on an accelerator.
"""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


class OnAccelerator(torch.Tensor):
    is_cuda = True


def scatter(original, dst, *args, **kwargs):
    return original(dst.as_subclass(OnAccelerator), *args, **kwargs)


for name in "fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask":
    target = f"sglang.kernels.ops.mamba.mamba_state_scatter_triton.{name}"
    HookRegistry.register(target, scatter, HookType.AROUND)
