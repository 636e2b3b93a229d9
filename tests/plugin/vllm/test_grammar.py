"""Grammar masks of fewer rows, on vLLM's real worker and a device that runs its kernels late."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.worker.gpu import structured_outputs

from echodraft.plugin.vllm.worker.grammar import NarrowMasks

WIDTHS, VOCABULARY = (1, 2, 3, 4), 32


def test_compiling_each_width_overwrites_no_mask_that_a_kernel_has_yet_to_read(monkeypatch):
    kernel, queued = structured_outputs._apply_grammar_bitmask_kernel, []

    def queue(*args, **kwargs):
        queued.append(partial(kernel[len(args[2]), 1], *args, **kwargs))

    def synchronize():
        while queued:
            queued.pop(0)()

    late = defaultdict(lambda: queue)
    monkeypatch.setattr(structured_outputs, "_apply_grammar_bitmask_kernel", late)
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    worker = NarrowMasks(VOCABULARY, WIDTHS[-1])
    # Each row allows the one token of its own number.
    masks = (1 << np.arange(8, dtype=np.int32))[:, None]
    batch = SimpleNamespace(req_ids=["a", "b"], cu_num_logits=torch.tensor([0, 4, 8] + [8] * 8))
    for _ in range(worker.grammar_bitmask.max_concurrency):  # its buffers grow to their full size
        worker.grammar_bitmask.copy_to_uva(masks)
        worker.logits_indices.copy_to_uva([0] * len(masks))
    worker.to_compile, logits = WIDTHS, torch.zeros(8, VOCABULARY)

    worker.apply_grammar_bitmask(logits, batch, batch.req_ids, masks)
    assert queued, "the step's own call must not wait"
    synchronize()
    assert logits.isfinite().nonzero().tolist() == [[row, row] for row in range(8)]
