"""Order the decodes that have no draft ahead of every prefill."""

from collections.abc import Callable

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch("vllm/draftless-batch-order", "vllm.v1.worker.gpu.model_runner", adds="no_drafts or ")


@hook(
    "vllm.v1.worker.gpu.model_runner.sort_batch_req_ids",
    retired_by="ordering the requests that have no draft by their tokens alone",
    patch=PATCH,
)
def sort_decodes_first(
    original: Callable[..., list[str]],
    tokens: dict[str, int],
    drafts: dict[str, list[int]],
    decode_query_len: int,
) -> list[str]:
    """A prefill chunk of the full width is put ahead of the decodes that have no draft, and
    backends take every request from the first prefill on for a prefill."""
    order = original(tokens, drafts, decode_query_len)
    return sorted(order, key=lambda request: 0 if drafts.get(request) else tokens[request])
