"""Sampling with drafts: plain decoding's distribution, and for a seed plain decoding's text."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from sglang.srt.runtime_context import get_device, get_spec
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.speculative import eagle_utils

from echodraft.flags import read_flags
from echodraft.platforms import ASCEND, platform_of
from echodraft.plugin.patches import SAMPLED_VERIFY
from echodraft.plugin.sglang.draws import draw_tokens, group_requests
from echodraft.verify.batched import NO_NODE, accept, parents_from_links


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


def engine_verifies(facts: Any) -> bool:
    """Whether a batch with these `SamplingFacts` is left to SGLang's own kernels."""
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


def accept_draft_tree(
    original: Callable[..., Any], batch: Any, logits: torch.Tensor, info: Any, **options: Any
) -> Any:
    """Around the step that picks the accepted path. `logits` is [requests * width, vocabulary]."""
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


def admit_min_p(original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Around the admission of a request, which asks `is_some` only in order to refuse min-p."""
    scheduler.spec_algorithm.is_some = lambda: False
    try:
        original(scheduler, *args, **kwargs)
    finally:
        del scheduler.spec_algorithm.is_some


def any_row_with_seed(_original: object, has_seed: Any, top_ks: Any) -> bool:
    """In place of the check by which SGLang drops requests' seeds under speculation."""
    return bool((has_seed & (top_ks > 1)).any())


def sample_after_prefill(
    original: Callable[..., torch.Tensor],
    sampler: Any,
    logits_output: Any,
    info: Any,
    return_logprob: bool,
    top_logprobs_nums: Any,
    token_ids_logprobs: Any,
    positions: torch.Tensor,
    *,
    logprob_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """Around the sampler, which draws after a prefill and in a step with no draft.

    In a batch of several groups, a seeded token would depend on the other requests. It is drawn
    here and forced on the sampler, as the watermark does, and logprobs still come from the real
    logits.
    """
    logits = logits_output.next_token_logits
    rest = (return_logprob, top_logprobs_nums, token_ids_logprobs, positions)
    # A greedy batch has no `params`, and neither have the rows that `draw_tokens` sends here.
    if not info.facts.seeded or len(group_requests(getattr(info.facts, "params", ()))) < 2:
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
