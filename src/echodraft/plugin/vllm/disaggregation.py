"""Instances that exchange a model's state through a KV connector must agree on the draft length.

A recurrent layer's convolution state has a column for each draft token, and the ring buffers of a
few other models grow with the draft too. A connector copies those states as bytes.
"""

from collections.abc import Callable
from typing import Any

from echodraft.plugin.vllm import is_ours
from echodraft.plugin.vllm.backend_table import MODELS_WITH_DRAFT_RINGS
from echodraft.plugin.vllm.backends import is_recurrent, module_of

_NIXL = "NixlConnector", "NixlPushConnector"
_IN_MEMORY = "CPUOffloadingSpec"


def shares_state_sized_by_draft(config: Any) -> bool:
    model, transfer = config.model_config, config.kv_transfer_config
    if transfer is None or not transfer.is_kv_transfer_instance or _stays_local(transfer):
        return False
    return is_recurrent(model) or module_of(model) in MODELS_WITH_DRAFT_RINGS


def _stays_local(transfer: Any) -> bool:
    """Whether the connector only offloads to this instance's own host memory."""
    if transfer.kv_connector == "OffloadingConnector":
        return bool(transfer.get_from_extra_config("spec_name", _IN_MEMORY) == _IN_MEMORY)
    return bool(transfer.kv_connector == "SimpleCPUOffloadConnector")


def nixl_misses_state_sizes(config: Any) -> bool:
    """Whether NIXL is in use, and would accept a peer whose states have another size.

    From vLLM 0.36 on, the handshake has each state's shape in place of `ssm_sizes`, and checks it.
    """
    if not shares_state_sized_by_draft(config):
        return False
    if not any(map(config.kv_transfer_config.has_connector, _NIXL)):
        return False
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata

    return "ssm_sizes" in NixlAgentMetadata.__dataclass_fields__


def add_remote_agent(
    original: Callable[..., str], worker: Any, peer: Any, *args: Any, **kwargs: Any
) -> str:
    """Around the call in which NIXL's worker takes a peer's handshake."""
    if is_ours(worker.vllm_config):
        (conv, ssm), (peer_conv, peer_ssm) = worker._mamba_ssm_size, peer.ssm_sizes
        if conv * peer_ssm != peer_conv * ssm:  # tensor parallelism divides both states alike
            raise RuntimeError(
                f"echodraft: the recurrent states of engine {peer.engine_id} have another size "
                "than this instance's, so a transfer would corrupt them. Their size follows the "
                "draft length: give both instances a speculative config with "
                f"num_speculative_tokens={worker.vllm_config.num_speculative_tokens}, and the same "
                "ECHODRAFT_MAX_DRAFT."
            )
    return original(worker, peer, *args, **kwargs)
