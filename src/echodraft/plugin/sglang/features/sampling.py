"""Sampling with drafts: plain decoding's distribution, and for a seed plain decoding's text."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_device, get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.speculative import eagle_utils

from echodraft.flags import read_flags
from echodraft.platforms import ASCEND, platform_of
from echodraft.plugin.hooks import Patch, hook
from echodraft.plugin.sglang.features.draws import draw_tokens, group_requests, params_of
from echodraft.verify.batched import NO_NODE, accept, parents_from_links

# With this patch SGLang samples losslessly on any device, though still with no seeds.
SAMPLED_VERIFY = Patch(
    "sglang/verify-sampling", "sglang.srt.speculative.eagle_utils:sample_target_tokens_torch"
)


def _has_sampling_kernel() -> bool:
    """Whether SGLang has its own lossless verify for sampled requests on this device."""
    rejects = get_spec().speculative_use_rejection_sampling
    verifies_greedily = eagle_utils._verify_uses_greedy(
        is_all_greedy=False,
        is_cpu=eagle_utils._is_cpu,
        is_hip=eagle_utils._is_hip,
        is_xpu=eagle_utils._is_xpu,
        use_rejection_sampling=rejects,
    )
    kernels = (
        eagle_utils.chain_speculative_sampling_triton
        if rejects
        else eagle_utils.tree_speculative_sampling_target_only,
        eagle_utils.top_k_renorm_prob,
        eagle_utils.top_p_renorm_prob,
    )
    return not verifies_greedily and None not in kernels


def describe_sampling() -> str:
    """For the start-up line."""
    if read_flags().sampling:
        return "lossless sampling"
    if SAMPLED_VERIFY.is_applied() or _has_sampling_kernel():
        return "SGLang's own sampling, with no seeds (ECHODRAFT_SAMPLING=0)"
    return "NO lossless sampling (ECHODRAFT_SAMPLING=0)"


def engine_verifies(facts: SamplingFacts) -> bool:
    """Whether a batch with these facts is left to SGLang's own kernels."""
    if facts.all_greedy:
        return True
    # Its kernel tests a coin for each draft token, so a seeded text would follow the drafts.
    if facts.seeded or facts.need_min_p:
        return False
    # The vendor's is compiled for each width and batch size, while requests wait. That pays only
    # for a head's sampled tokens, of which it accepts more.
    on_ascend = platform_of(get_device().device) is ASCEND
    is_worth_it = not on_ascend or get_spec().speculative_use_rejection_sampling
    return is_worth_it and _has_sampling_kernel()


@hook(
    "sglang.srt.speculative.eagle_worker_common.accept_draft_tree",
    flag="ECHODRAFT_SAMPLING",
    retired_by="a verify that draws each row with the plain sampler",
)
def accept_draft_tree(
    original: Callable[..., TreeAccept],
    batch: ScheduleBatch,
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    **options: Any,
) -> TreeAccept:
    """A seeded text would follow the drafts, and some devices would verify a sampled request
    greedily.

    `logits` is [requests * width, vocabulary].
    """
    if engine_verifies(info.facts):
        return original(batch, logits, info, **options)
    rows, output = options["verify_input"], options["logits_output"]
    if logits is output.next_token_logits:
        logits = output.gather_vocab_shard()
    shape = rows.retrieve_index.shape
    draws = draw_tokens(logits, info, rows.positions.view(shape))
    parents = parents_from_links(rows.retrieve_next_token, rows.retrieve_next_sibling)
    path, accept_lens = accept(rows.draft_token.view(shape), parents, draws)
    index = torch.where(path == NO_NODE, NO_NODE, rows.retrieve_index.gather(1, path.clamp_min(0)))
    return TreeAccept(
        tokens=draws.int().view(-1), accept_lens=accept_lens.int(), accept_index=index.int()
    )


@hook(
    "sglang.srt.managers.scheduler.Scheduler._handle_generate_request",
    flag="ECHODRAFT_SAMPLING",
    retired_by="a verify that draws each row with the plain sampler",
)
def admit_min_p(
    original: Callable[..., None], scheduler: Scheduler, *args: Any, **kwargs: Any
) -> None:
    """SGLang refuses min_p under speculation.

    As it admits a request, it asks `is_some` only for that.
    """
    vars(scheduler.spec_algorithm)["is_some"] = lambda: False
    try:
        original(scheduler, *args, **kwargs)
    finally:
        del scheduler.spec_algorithm.is_some


@hook(
    "sglang.srt.sampling.sampling_params_pool._any_row_with_seed",
    flag="ECHODRAFT_SAMPLING",
    retired_by="a verify that draws each row with the plain sampler",
)
def any_row_with_seed(
    _original: object, has_seed: NDArray[np.bool_], top_ks: NDArray[np.int32]
) -> bool:
    """SGLang ignores requests' seeds under speculation."""
    return bool((has_seed & (top_ks > 1)).any())


@hook(
    "sglang.srt.layers.sampler.Sampler.forward",
    flag="ECHODRAFT_SAMPLING",
    retired_by="keying seeded noise by the token, whatever the batch holds",
)
def sample_after_prefill(
    original: Callable[..., torch.Tensor],
    sampler: object,
    logits_output: LogitsProcessorOutput,
    info: SamplingBatchInfo,
    return_logprob: bool,
    top_logprobs_nums: object,
    token_ids_logprobs: object,
    positions: torch.Tensor,
    *,
    logprob_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """SGLang's seeded draw after a prefill, or in a step with no draft, depends on the other
    requests of the batch.

    In a batch of several groups the token is drawn here and forced on the sampler, as the watermark
    does. Logprobs still come from the real logits.
    """
    logits = logits_output.next_token_logits
    rest = (return_logprob, top_logprobs_nums, token_ids_logprobs, positions)
    if not info.facts.seeded or len(group_requests(params_of(info))) < 2:
        return original(sampler, logits_output, info, *rest, logprob_logits=logprob_logits)
    tokens = draw_tokens(logits, info, positions[:, None])
    logits_output.next_token_logits = torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)
    facts = msgspec.structs.replace(
        info.facts, need_top_k=False, need_top_p=False, need_min_p=False
    )
    real_logits = logits if logprob_logits is None else logprob_logits
    try:
        return original(
            sampler,
            logits_output,
            dataclasses.replace(info, facts=facts),
            *rest,
            logprob_logits=real_logits if return_logprob else None,
        )
    finally:
        logits_output.next_token_logits = logits
