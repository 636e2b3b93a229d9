"""Refuse a NIXL peer whose recurrent states were sized for another draft length.

A connector copies those states as bytes, and their size follows the draft length.
"""

from collections.abc import Callable
from typing import Any

from echodraft.plugin.hooks import hook
from echodraft.plugin.vllm.wire import is_ours


@hook(
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker"
    ".NixlBaseConnectorWorker.add_remote_agent",
    retired_by="vLLM 0.36, whose handshake compares the states' shapes",
)
def check_peer(
    original: Callable[..., str], worker: Any, peer: Any, *args: Any, **kwargs: Any
) -> str:
    """NIXL's handshake accepts a peer whose recurrent states were sized for another draft."""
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
