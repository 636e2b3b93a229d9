"""SGLang's own drafter, for `ECHODRAFT_DRAFTER=0`, where only chains can be verified."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative import ngram_worker

from echodraft.drafting.layout import longest_branches
from echodraft.platforms.ascend.kv_move import UnknownLayoutError, check_layout
from echodraft.platforms.ascend.tree import compile_reconstruction
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.patches import TRUE_CHAINS


def alloc_memory_pool(original: Callable[..., None], worker: Any, **kwargs: Any) -> None:
    """Around the stock worker's last step before it captures graphs."""
    original(worker, **kwargs)
    try:
        if not TRUE_CHAINS.is_applied():  # with which it moves no KV
            check_layout(worker.token_to_kv_pool_allocator.get_kvcache())
    except UnknownLayoutError as error:
        raise StartupError(
            f"SGLang's own drafter moves KV after each step, and here it cannot: {error}. "
            "Unset ECHODRAFT_DRAFTER=0, since echodraft's chains need no move."
        ) from None
    # On Ascend, only the watermark reads the full mask.
    ngram_worker.USE_FULL_MASK = get_exec().features.enable_watermark
    compile_reconstruction()


def keep_longest_branches(
    original: Callable[..., Any], worker: Any, batch: Any
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Around `_prepare_draft_tokens`: flat tokens and masks, for [requests, width] nodes."""
    tokens, mask = original(worker, batch)
    width = worker.draft_token_num
    chains = longest_branches(
        tokens.reshape(-1, width),
        mask.reshape(-1, width, width).astype(np.bool_),
        pad=worker.model_runner.model_config.vocab_size - 1,
    )
    return chains.ravel(), np.tile(np.tri(width, dtype=np.bool_).ravel(), len(chains))
