"""Send and apply only the grammar masks of rows that a step verifies.

vLLM gives each request a mask for every row of the full width. At a large vocabulary, a few hundred
requests then move tens of megabytes between the forward pass and the sampler.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_NO_DRAFT = -1  # vLLM leaves the rows after this token unmasked


def narrow_masks(
    masks: NDArray[np.int32], drafts: Iterable[Sequence[int]], widths: Sequence[int]
) -> NDArray[np.int32]:
    """[requests x full width, words] to [requests x one of `widths`, words]."""
    needed = 1 + max(len([*takewhile(_NO_DRAFT.__ne__, draft)]) for draft in drafts)
    return _first_rows(masks, widths[-1], min(width for width in widths if width >= needed))


def _first_rows(masks: NDArray[np.int32], stride: int, width: int) -> NDArray[np.int32]:
    words = masks.shape[1]
    return np.ascontiguousarray(masks.reshape(-1, stride, words)[:, :width]).reshape(-1, words)


def apply_masks(
    original: Callable[..., None],
    worker: Any,
    logits: Any,
    batch: Any,
    request_ids: list[str],
    masks: NDArray[np.int32],
) -> None:
    """Around `apply_grammar_bitmask`, which takes the masks to have the full width."""
    if not request_ids:
        return
    full_width, given = worker.mask_stride, len(masks) // len(request_ids)
    # Its kernel compiles for each width. The first call is the warm-up's, and a mask may be applied
    # any number of times.
    to_compile = [width for width in vars(worker).pop("echodraft_widths", ()) if width < given]
    try:
        for width in *to_compile, given:
            worker.mask_stride = width
            original(worker, logits, batch, request_ids, _first_rows(masks, given, width))
            if width != given:
                # The kernel reads its masks from a ring of host buffers, sized for one call a step.
                # The calls that follow would overwrite them while the kernel is still queued.
                torch.accelerator.synchronize()
    finally:
        worker.mask_stride = full_width
