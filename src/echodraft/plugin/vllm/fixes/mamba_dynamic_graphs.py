"""Let the Mamba backends capture graphs of any width."""

from collections.abc import Callable
from typing import Any

from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch(
    "vllm/mamba-dynamic-graphs",
    "vllm.v1.attention.backends.mamba_attn",
    # The patch only deletes an assertion, so it is known by the lines that it brings together.
    adds='<= max_num_seq."\n        )\n\n        num_accepted_tokens = None\n',
)


@hook(
    "vllm.v1.attention.backends.mamba_attn.BaseMambaAttentionMetadataBuilder"
    ".build_for_cudagraph_capture",
    flag="ECHODRAFT_TRIM",
    retired_by="dropping that assertion",
    patch=PATCH,
)
def capture_any_width(
    original: Callable[..., object],
    builder: BaseMambaAttentionMetadataBuilder[Any],
    metadata: CommonAttentionMetadata,
) -> object:
    """The Mamba builders assert that a captured step has the full width, though they use its
    `max_query_len` only as an upper bound."""
    full_width = max(metadata.max_query_len, 1 + builder.num_spec_tokens)
    return original(builder, metadata.replace(max_query_len=full_width))
