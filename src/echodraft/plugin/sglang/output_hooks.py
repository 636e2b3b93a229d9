"""The hooks that make SGLang's responses under NGRAM those of plain decoding."""

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook

_SPECULATIVE = "sglang.srt.speculative"
_OURS = "echodraft.plugin.sglang"

SAMPLING_HOOKS = (
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.accept_draft_tree",
        replacement=f"{_OURS}.sampling:accept_draft_tree",
        reason="on this device SGLang verifies sampled requests greedily, or has no sampler",
        flag="ECHODRAFT_SAMPLING",
        retired_by="a portable verify for sampled requests",
        patch=patches.SAMPLED_VERIFY,
    ),
    Hook(
        target="sglang.srt.managers.scheduler.Scheduler._handle_generate_request",
        replacement=f"{_OURS}.sampling:admit_min_p",
        reason="SGLang refuses min_p under speculation",
        flag="ECHODRAFT_SAMPLING",
        retired_by="a portable verify for sampled requests",
        patch=patches.SAMPLED_VERIFY,
    ),
    Hook(
        target="sglang.srt.sampling.sampling_params_pool._any_row_with_seed",
        replacement=f"{_OURS}.sampling:any_row_with_seed",
        reason="SGLang ignores requests' seeds under speculation",
        flag="ECHODRAFT_SAMPLING",
        retired_by="a portable verify for sampled requests",
        patch=patches.SAMPLED_VERIFY,
    ),
    Hook(
        target="sglang.srt.layers.sampler.Sampler.forward",
        replacement=f"{_OURS}.sampling:sample_after_prefill",
        reason="a seeded token must be the same whether a prefill or a verify step draws it",
        flag="ECHODRAFT_SAMPLING",
        retired_by="a portable verify for sampled requests",
        patch=patches.SAMPLED_VERIFY,
    ),
)
