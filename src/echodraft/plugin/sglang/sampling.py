"""Lossless sampling under NGRAM, on devices where SGLang would verify greedily or not at all."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.speculative import eagle_utils

from echodraft.flags import read_flags
from echodraft.plugin.patches import SAMPLED_VERIFY
from echodraft.verify.batched import NO_NODE, accept, draw, parents_from_links
from echodraft.verify.sampling import seeded_noise, truncate


def engine_samples_drafts() -> bool:
    """Whether SGLang has its own lossless verify for sampled requests on this device."""
    return SAMPLED_VERIFY.is_applied() or has_sampling_kernel()


def has_sampling_kernel() -> bool:
    verifies_greedily = eagle_utils._verify_uses_greedy(
        is_all_greedy=False,
        is_cpu=eagle_utils._is_cpu,
        is_hip=eagle_utils._is_hip,
        is_xpu=eagle_utils._is_xpu,
        use_rejection_sampling=get_spec().speculative_use_rejection_sampling,
    )
    kernels = (
        eagle_utils.tree_speculative_sampling_target_only,
        eagle_utils.top_k_renorm_prob,
        eagle_utils.top_p_renorm_prob,
    )
    return not verifies_greedily and None not in kernels


def describe_sampling() -> str:
    """For the start-up line."""
    if engine_samples_drafts():
        return "SGLang's own sampling"
    if read_flags().sampling:
        return "lossless sampling"
    return "NO lossless sampling (ECHODRAFT_SAMPLING=0)"


def _draw_tokens(logits: torch.Tensor, info: Any, positions: torch.Tensor) -> torch.Tensor:
    """A token for each row of `logits`, [requests, rows, vocabulary], the same on all ranks.

    Penalties, grammar masks and biases are in the logits already.
    """
    probs = torch.softmax(logits.float() / info.temperatures.view(-1, 1, 1), dim=-1)
    vocab_size = probs.shape[-1]
    if info.facts.truncates:
        keep = info.facts.max_top_k or vocab_size
        probs = truncate(probs, info.top_ks, info.top_ps, info.min_ps, keep)
    if info.sampling_seeds is None:
        noise = torch.empty_like(probs).exponential_()
    else:
        noise = seeded_noise(info.sampling_seeds, positions, vocab_size)
    tokens = draw(probs, noise)
    if info.facts.any_greedy:  # so that ties break as they do in a greedy batch
        tokens = torch.where(info.top_ks.view(-1, 1) <= 1, logits.argmax(dim=-1), tokens)
    tokens = tokens.int()
    get_parallel().tp_group.broadcast(tokens, src=0)
    return tokens.long()


def accept_draft_tree(
    original: Callable[..., Any], batch: Any, logits: torch.Tensor, info: Any, **options: Any
) -> Any:
    """Around the step that picks the accepted path. `logits` is [requests * width, vocabulary]."""
    if info.facts.all_greedy:
        return original(batch, logits, info, **options)
    rows = options["verify_input"]
    shape = rows.retrieve_index.shape
    draws = _draw_tokens(logits.view(*shape, -1), info, rows.positions.view(shape))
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
    """Around the sampler, which under NGRAM draws only the token that follows a prefill.

    SGLang's seeded draw differs from ours, and with the other requests of the batch, so a seeded
    text would change with load and at each retraction. The token is drawn here and forced on the
    sampler, as the watermark does, and logprobs still come from the real logits.
    """
    logits = logits_output.next_token_logits
    rest = (return_logprob, top_logprobs_nums, token_ids_logprobs, positions)
    # A request for the sampling mask needs the real logits in the sampler.
    if (
        info.sampling_seeds is None
        or info.facts.all_greedy
        or info.sampling_mask_batch_indices is not None
    ):
        return original(sampler, logits_output, info, *rest, logprob_logits=logprob_logits)
    tokens = _draw_tokens(logits[:, None], info, positions[:, None].long())
    logits_output.next_token_logits = torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)
    facts = msgspec.structs.replace(
        info.facts, seeded=False, need_top_k=False, need_top_p=False, need_min_p=False
    )
    unseeded = dataclasses.replace(info, sampling_seeds=None, facts=facts)
    real_logits = logits if logprob_logits is None else logprob_logits
    try:
        return original(
            sampler,
            logits_output,
            unseeded,
            *rest,
            logprob_logits=real_logits if return_logprob else None,
        )
    finally:
        logits_output.next_token_logits = logits
