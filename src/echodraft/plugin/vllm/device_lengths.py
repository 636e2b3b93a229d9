"""Device lengths: our planner sets a step's total, and vLLM's adaptive verification shares it out.

vLLM's flag would change the choice of backend, and stop a server that cannot take it. So it is set
only once the model has loaded, and only where vLLM would have accepted that backend. It is
cleared again whenever no builder can read it: vLLM checks its configuration once more after
start-up, and would find that the graph sizes do not follow from it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.config.compilation import CUDAGraphMode
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from echodraft.plugin.vllm import head_steps
from echodraft.plugin.vllm.backend_rules import qualified_name
from echodraft.plugin.vllm.backend_table import BUILDERS, COMMON_MODEL_STATES, DEVICE_BUILDERS
from echodraft.plugin.vllm.backends import backend_name, declares_any_batch, unchecked_options
from echodraft.plugin.vllm.draft_length import has_native_indexer
from echodraft.plugin.vllm.trimming import declines_adaptive_verification


def switch_on_backends(runner: Any, kv_cache_config: Any) -> str | None:
    """Set the flag that the metadata builders read as they are made, or return what forbids it.

    A builder that has read it still takes every step that it took without it.
    """
    config = runner.vllm_config
    refusal = next(_refused_options(runner), None)
    if refusal is None:
        config.speculative_config.enable_adaptive_verification = True  # FlashInfer answers by it
        with set_current_vllm_config(config):
            refusal = next(_refused_backends(runner, kv_cache_config), None)
        config.speculative_config.enable_adaptive_verification = refusal is None
    return refusal


def _refused_options(runner: Any) -> Iterator[str]:
    config, state = runner.vllm_config, runner.model_state
    mode = config.compilation_config.cudagraph_mode
    in_use = {
        "enable_adaptive_verification=false": declines_adaptive_verification(config),
        # vLLM's own refusals.
        "a server with no full graphs for decoding alone": not (
            mode.separate_routine()
            and mode.decode_mode() is CUDAGraphMode.FULL
            and config.compilation_config.decode_cudagraph_capture_request_sizes
        ),
        "LoRA": config.lora_config is not None,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "--return-sampling-mask": config.model_config.return_sampling_mask,
        # These have read the flag already, as the model loaded.
        "--enable-batch-sharded-sampling": runner.batch_sharder is not None,
        type(state).__name__: qualified_name(type(state)) not in COMMON_MODEL_STATES
        or state.get_additional_cg_support()[0] is not AttentionCGSupport.ALWAYS,
        # These follow the host's lengths.
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--use-replayssm": config.cache_config.use_replayssm,
        # Under the flag it would be given up in every step, the head's own too.
        "the sparse indexer's kernel for whole requests": head_steps(config)
        and has_native_indexer(config, config.num_speculative_tokens)
        and current_platform.is_device_capability_family(90),
    }
    yield from (name for name, used in in_use.items() if used)
    yield from unchecked_options(config)


def _refused_backends(runner: Any, kv_cache_config: Any) -> Iterator[str]:
    config = runner.vllm_config
    for group in kv_cache_config.kv_cache_groups:
        layers = get_layers_from_vllm_config(config, AttentionLayerBase, group.layer_names)
        for name, layer in layers.items():
            backend, spec = layer.get_attn_backend(), group.kv_cache_specs[name]
            if not takes_device_lengths(backend, config, spec):
                yield backend_name(backend.get_builder_cls())


def takes_device_lengths(backend: Any, config: Any, spec: Any) -> bool:
    """Whether our table allows it, and the backend declares what vLLM asks of it."""
    builder = backend.get_builder_cls()
    name = qualified_name(builder)
    if not (name in DEVICE_BUILDERS if name in BUILDERS else declares_any_batch(builder)):
        return False
    if not backend.supports_device_cpu_query_lens_mismatch():
        return False
    support = builder.get_cudagraph_support(config, spec)
    if support in (AttentionCGSupport.ALWAYS, AttentionCGSupport.NEVER):
        return support is AttentionCGSupport.ALWAYS
    widest = builder.get_varlen_cudagraph_max_query_len(config, spec)
    return widest is not None and widest >= config.uniform_decode_query_len


def prepare_builders(manager: Any, adaptive: bool) -> None:
    """Tell the builders whether their next step may be ragged, on a server with such graphs.

    A graph of one width is captured and replayed as on any other server. Given the flag, FlashInfer
    would run its variable-length kernel even in a step with no draft.
    """
    if not hasattr(manager, "adaptive_groups"):
        return
    manager.vllm_config.speculative_config.enable_adaptive_verification = adaptive
    for groups in manager.adaptive_groups:
        for builder in (builder for group in groups for builder in group.metadata_builders):
            if hasattr(builder, "use_trtllm_gen_varlen_decode"):
                builder.use_trtllm_gen_varlen_decode = adaptive


def capture(
    original: Callable[..., None], manager: Any, create_forward: Any, *args: Any, **kwargs: Any
) -> None:
    """Around `CudaGraphManager.capture`, which calls `create_forward` for each graph."""

    def prepare_and_create(desc: Any) -> Any:
        prepare_builders(manager, not desc.uniform_token_count)
        return create_forward(desc)

    original(manager, prepare_and_create, *args, **kwargs)
    prepare_builders(manager, adaptive=False)


class DeviceLengths(AdaptiveVerificationManager):
    """vLLM's manager, less its costs and its copy of the confidences on the host.

    The runner has it only while it prepares a step whose `total` the device is to share out.
    """

    total = 0

    def __init__(self, runner: Any) -> None:
        starts = runner.input_buffers.query_start_loc
        super().__init__(runner.req_states, starts, 1, get_max_chunk_logits(runner.vocab_size))
        self._confidence_probs.zero_()

    def warmup_budget_kernel(self) -> None:
        super().warmup_budget_kernel()
        # The first broadcast builds a communicator, which takes time and device memory.
        get_tp_group().broadcast(self._batch_draft_capacity[:1], src=0)

    def add_request(self, req_idx: int) -> None:
        self._confidence_probs[req_idx].zero_()

    def set_confidences(self, req_indices: torch.Tensor, confidences: torch.Tensor | None) -> None:
        """`confidences` are [requests, K], or `None` for requests that have no draft."""
        if confidences is None:
            self._confidence_probs.index_fill_(0, req_indices, 0)
        else:
            self._confidence_probs.index_copy_(0, req_indices, confidences)

    def get_num_tokens(self, tokens: Any, drafts: Any, slots: Any = None) -> int:
        """Returns the step's rows. `tokens` and `drafts` count what each request was scheduled.

        vLLM 0.36 passes arrays in the batch's order. vLLM 0.35 passes dictionaries by request id,
        with each draft's tokens, and reads the budget back in that form.
        """
        if isinstance(tokens, dict):
            lengths = {request: len(drafts.get(request, ())) for request in tokens}
            others = {request: count - lengths[request] for request, count in tokens.items()}
            scheduled, rows = sum(lengths.values()), sum(tokens.values())
        else:
            lengths, others = drafts, tokens - drafts
            scheduled, rows = int(drafts.sum()), int(tokens.sum())
        # The sampler would split more rows than one chunk by the host's lengths.
        room = max(self._max_total_logits - len(tokens), 0)
        total = min(self.total, scheduled, room)
        self._batch_budget = lengths, others, total
        return rows - scheduled + total

    def refill_draft_budget(self, desc: Any, dp_sync_state: Any, num_tokens: int, **_: Any) -> int:
        """Keep the total, where vLLM would fill a data-parallel rank's padding with more drafts.

        The grammar masks are cut to our total, so a row beyond it would be sampled with no mask.
        """
        return num_tokens
