"""Apply grammar masks that the scheduler has cut to the rows that a step verifies."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import override
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker


class NarrowMasks(StructuredOutputsWorker):
    """vLLM takes each request to have masks for the full width.

    Attributes:
        to_compile: The widths for which the kernel has yet to compile. The first call is the
            warm-up's, and a mask may be applied any number of times.
    """

    to_compile: Sequence[int] = ()

    @override
    def apply_grammar_bitmask(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        grammar_req_ids: list[str],
        grammar_bitmask: NDArray[np.int32],
    ) -> None:
        if not grammar_req_ids:
            return
        by_request = grammar_bitmask.reshape(len(grammar_req_ids), -1, grammar_bitmask.shape[1])
        given, words = by_request.shape[1:]
        narrower, self.to_compile = [width for width in self.to_compile if width < given], ()
        for width in *narrower, given:
            self.mask_stride = width
            masks = np.ascontiguousarray(by_request[:, :width]).reshape(-1, words)
            super().apply_grammar_bitmask(logits, input_batch, grammar_req_ids, masks)
            if width != given:
                # The kernel reads its masks from a ring of host buffers, sized for one call a step.
                # The calls that follow would overwrite them while the kernel is still queued.
                torch.accelerator.synchronize()
