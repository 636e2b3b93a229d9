"""SGLang's sampling verify as on CUDA. It needs `TRITON_INTERPRET=1`.

The kernels are SGLang's own Triton ports of its CUDA ones, which it has for ROCm.
"""

from sglang.kernels.ops.sampling import renorm_triton
from sglang.kernels.ops.speculative import target_only_sampling
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from sglang_cpu_rig import recurrent  # noqa: F401 - for its repair of the interpreter's masks
from sglang_cpu_rig.recorder import record


def sample_tree(*, candidates, **operands):
    record("sampling-kernel", requests=len(candidates))
    target_only_sampling.tree_speculative_sampling_target_only_triton(
        candidates=candidates, **operands
    )


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.maybe_init_draft_worker", HookType.BEFORE)
def bring_kernels(*_):
    from sglang.srt.speculative import eagle_utils

    eagle_utils._is_cpu = False
    eagle_utils.tree_speculative_sampling_target_only = sample_tree
    eagle_utils.top_k_renorm_prob = renorm_triton.top_k_renorm_probs_triton
    eagle_utils.top_p_renorm_prob = renorm_triton.top_p_renorm_probs_triton
