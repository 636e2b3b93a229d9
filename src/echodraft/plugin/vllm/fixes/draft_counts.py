"""Leave the padding of a short draft out of vLLM's counts of drafted and verified tokens."""

from collections.abc import Callable

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from echodraft.plugin.hooks import Patch, hook
from echodraft.plugin.vllm.worker.speculator import EchodraftSpeculator

PATCH = Patch(
    "vllm/draft-counts",
    "vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.num_valid_draft_tokens",
)

_Counts = tuple[torch.Tensor | None, torch.Tensor | None]


@hook(
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner._get_num_drafted_and_verified",
    retired_by="num_valid_draft_tokens from the speculator",
    patch=PATCH,
)
def count_without_padding(
    original: Callable[..., _Counts], runner: GPUModelRunner, batch: InputBatch
) -> _Counts:
    """Padding counts as drafted unless it is -1, which the embedding cannot take."""
    speculator = runner.speculator
    if not isinstance(speculator, EchodraftSpeculator) or batch.num_draft_tokens_per_req is None:
        return original(runner, batch)
    drafted = speculator.num_valid_draft_tokens[batch.idx_mapping]
    rows = batch.cu_num_logits.diff() - runner.model_state.num_new_sampled_tokens_per_step
    return drafted, torch.minimum(rows, drafted)
