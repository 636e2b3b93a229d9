"""Time the host fallback that reads trees back from their masks. It needs torch, and no NPU."""

import sys
import timeit

import numpy as np
import torch

from echodraft.drafting.draft import DraftBatch
from echodraft.drafting.layout import lay_out
from echodraft.platforms.ascend.tree import reconstruct_indices_from_tree_mask

BATCH, WIDTH, TARGET = 64, 16, 150


def main():
    parents = np.random.default_rng(0).integers(-1, np.arange(WIDTH - 1), (BATCH, WIDTH - 1))
    drafts = DraftBatch(np.full(BATCH, WIDTH - 1), parents, parents, parents)
    seq_lens = torch.full((BATCH,), 4096)
    mask = torch.from_numpy(lay_out(drafts, [0] * BATCH, seq_lens.numpy(), WIDTH, pad=0).mask)
    outputs = torch.empty((4, BATCH, WIDTH), dtype=torch.int64).unbind()

    def reconstruct():
        reconstruct_indices_from_tree_mask(mask.view(-1), seq_lens, *outputs, BATCH, WIDTH)

    microseconds = np.median(timeit.repeat(reconstruct, number=100, repeat=21)) / 100 * 1e6
    print(f"batch {BATCH}, width {WIDTH}: {microseconds:.0f} microseconds (target {TARGET})")
    return int(microseconds >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
