"""SGLang's own drafter on an Ascend NPU, for `ECHODRAFT_DRAFTER=0`."""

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


class StockChainWorker(ngram_worker.NGRAMWorker):
    """The stock drafter branches even at breadth 1, and Ascend would verify that as one chain."""

    def alloc_memory_pool(self, **kwargs: Any) -> None:
        super().alloc_memory_pool(**kwargs)
        self._engine_drafts_chains = TRUE_CHAINS.is_applied()  # and then moves no KV
        try:
            if not self._engine_drafts_chains:
                check_layout(self.token_to_kv_pool_allocator.get_kvcache())
        except UnknownLayoutError as error:
            raise StartupError(
                f"SGLang's own drafter moves KV after each step, and here it cannot: {error}. "
                "Unset ECHODRAFT_DRAFTER=0, since echodraft's chains need no move."
            ) from None
        # The stock worker's own switch. On Ascend, only the watermark reads the full mask.
        ngram_worker.USE_FULL_MASK = get_exec().features.enable_watermark
        compile_reconstruction()

    def _prepare_draft_tokens(self, batch: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        tokens, mask = super()._prepare_draft_tokens(batch)
        if self._engine_drafts_chains:
            return tokens, mask
        width = self.draft_token_num
        chains = longest_branches(
            tokens.reshape(-1, width),
            mask.reshape(-1, width, width).astype(np.bool_),
            pad=self.model_runner.model_config.vocab_size - 1,
        )
        return chains.ravel(), np.tile(np.tri(width, dtype=np.bool_).ravel(), len(chains))
