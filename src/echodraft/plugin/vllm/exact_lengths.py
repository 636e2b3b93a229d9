"""Give the host true context lengths in the steps where a backend would rely on them.

Under async scheduling the host counts the drafts of the step in flight as accepted. That is
harmless while decodes keep to a backend's decode path, which reads the lengths on the device. But
some backends, such as most of MLA's, send a decode whose width differs from the first one's down
their prefill path, which reads the host's lengths. The request would then attend to stale KV.

Where the plugin trims, it gives such a backend one width. At a fixed shape the widths are the
scheduler's, and they differ when the context limit or the token budget cuts a draft short.
"""

from collections.abc import Callable
from typing import Any

from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from echodraft.plugin.vllm.scheduled import scheduled_drafts


def prepare_inputs(
    original: Callable[..., Any], runner: Any, scheduled: Any, state: Any, *args: Any
) -> Any:
    """Around `prepare_inputs`. A step of unequal widths waits for the step before it."""
    ours = getattr(runner, "echodraft", None)
    if (
        ours is not None
        and ours.trimmer.needs_exact_lengths
        and len(set(scheduled_drafts(scheduled).values())) > 1
    ):
        states, rows = runner.req_states, state.idx_mapping_np
        with gpu_sync_allowed():
            computed = states.num_computed_tokens.gpu.cpu().numpy()
        states.num_computed_tokens_np[rows] = computed[rows]
    return original(runner, scheduled, state, *args)
