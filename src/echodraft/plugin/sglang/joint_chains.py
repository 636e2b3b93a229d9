"""The head's chain, and the verify input of a chain that may have other tokens or another width."""

from functools import cache
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from sglang.srt.speculative.eagle_worker_common import build_eagle_verify_input
from sglang.srt.speculative.spec_utils import spec_stage_span

from echodraft.plugin.sglang.joint_graphs import head_scope


class HeadChain(NamedTuple):
    tokens: torch.Tensor  # [requests, steps] of int64
    probs: torch.Tensor | None  # [requests, steps, vocabulary], if they were sampled from these
    verify_input: Any  # SGLang's, if the head ran all its steps. `tokens` is a view of it


class Chains(NamedTuple):
    """Drafts on the device. The head's alone have one length, and no `from_head`."""

    tokens: torch.Tensor  # [requests, any] of int64, with padding past each length
    lengths: torch.Tensor | int
    # Like `tokens`, of bool. It is no prefix: after a token of ours that the head drew as well, a
    # chain may follow the head again.
    from_head: torch.Tensor | None = None

    def cut(self, width: int, pad: int) -> "Chains":
        """With exactly `width - 1` columns. Only the head's may have fewer."""
        (tokens, lengths, from_head), steps = self, width - 1
        if steps > tokens.shape[1]:
            tokens = torch.nn.functional.pad(tokens, (0, steps - tokens.shape[1]), value=pad)
        return Chains(
            tokens[:, :steps],
            min(lengths, steps) if isinstance(lengths, int) else lengths.clamp(max=steps),
            None if from_head is None else from_head[:, :steps],
        )


def run_head(head: Any, batch: Any, steps: int) -> HeadChain:
    """Its first token is free: draft-extend left it. For any more, it runs all its steps."""
    size = len(batch.reqs)
    if steps > 1 or head.speculative_num_steps == 1:
        with head_scope(head), spec_stage_span("draft"):
            stock = head.draft(batch)
        return HeadChain(stock.draft_token.view(size, -1)[:, 1:], stock.draft_probs, stock)
    tokens, probs = batch.spec_info.topk_index, None
    if head.hot_token_id is not None:
        tokens = head.hot_token_id[tokens]
    if get_spec().speculative_use_rejection_sampling and not batch.sampling_info.facts.all_greedy:
        probs = head._build_verify_draft_probs([batch.spec_info.draft_probs], tokens)
    return HeadChain(tokens.long(), probs, None)


def take_first_ranks_tokens(chain: HeadChain) -> None:
    """For a chain that is verified unmerged. A head may round otherwise on each rank."""
    group = get_parallel().tp_group
    if group.world_size > 1:
        chain.tokens.copy_(group.broadcast(chain.tokens.contiguous(), src=0))


def verify_input(worker: Any, batch: Any, head: HeadChain, chains: Chains) -> Any:
    """For a step as wide as `chains`, whose backends must be in place."""
    tokens = chains.tokens
    if head.verify_input is not None and tokens.shape == head.tokens.shape:
        result = head.verify_input
        if isinstance(chains.lengths, int) and chains.lengths == tokens.shape[1]:
            return result
        head.tokens.copy_(tokens)
    else:
        result = chain_input(worker, batch, tokens)
    if head.probs is not None:
        result.draft_probs = _draft_probs(head.probs, chains)
    return result


def chain_input(worker: Any, batch: Any, tokens: torch.Tensor) -> Any:
    """What SGLang would build for a head that had drafted `tokens`, [requests, steps]."""
    size, steps = tokens.shape
    if not steps:
        return worker._build_trivial_verify_input(batch)
    parents, order = _links(1 << (size - 1).bit_length(), steps, tokens.device)
    return build_eagle_verify_input(
        *(batch, batch.spec_info, parents[:size], order[:size], tokens.contiguous(), None),
        target_worker=worker.target_worker,
        topk=1,
        num_steps=steps,
        num_draft_tokens=steps + 1,
        tree_mask_mode=worker.draft_worker.tree_mask_mode,
        device=worker.device,
    )


def sample_head_unseeded(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the head's draw. Our verify needs no seed in it, and not every device can take one."""
    if not get_exec().deterministic.enable_deterministic_inference:
        kwargs["sampling_seeds"] = None
    return original(*args, **kwargs)


def _draft_probs(head_probs: torch.Tensor, chains: Chains) -> torch.Tensor:
    """The head's distribution for its tokens. Any other token, padding too, was certain."""
    size, steps = chains.tokens.shape
    if not steps:  # the kernel reads no row, but is handed an address
        return head_probs
    if chains.from_head is None:
        columns = torch.arange(steps, device=head_probs.device).expand(size, steps)
        is_ours = (columns >= chains.lengths)[..., None]
    else:
        is_ours = ~chains.from_head[..., None]
    if steps == head_probs.shape[1]:
        probs = head_probs
    else:
        probs = torch.nn.functional.pad(head_probs, (0, 0, 0, steps - head_probs.shape[1]))
    probs.masked_fill_(is_ours, 0)
    return probs.scatter_add_(2, chains.tokens[..., None], is_ours.to(probs.dtype))


@cache
def _links(requests: int, steps: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A chain as SGLang's tree builder takes it. One of a single token has no parents."""
    order = torch.arange(steps, device=device).repeat(requests, 1)
    return (order - 1)[:, : steps if steps > 1 else 0].contiguous(), order
