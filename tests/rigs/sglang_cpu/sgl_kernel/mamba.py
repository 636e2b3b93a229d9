"""What SGLang imports for any recurrent model. The tests' model runs none of it."""

import torch

from sgl_kernel import _absent

causal_conv1d_fn_cpu = causal_conv1d_update_cpu = chunk_gated_delta_rule_cpu = _absent
torch.ops.sgl_kernel.fused_gdn_gating_cpu = _absent
torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = _absent
