"""What we build on the host, against what the stock worker builds for an accelerator."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.speculative import ngram_worker

from echodraft.drafting.draft import DraftBatch
from echodraft.drafting.layout import lay_out
from echodraft.plugin.sglang.verify_input import VerifyInput, move_unless_chain


@st.composite
def batches(draw):
    size, width = draw(st.integers(1, 4)), draw(st.integers(1, 12))
    lengths = np.array([draw(st.integers(0, width - 1)) for _ in range(size)], np.int32)
    parents = [[draw(st.integers(-1, node - 1)) for node in range(width - 1)] for _ in range(size)]
    tokens = np.arange(size * (width - 1), dtype=np.int32).reshape(size, -1)
    drafts = DraftBatch(lengths, tokens, np.array(parents, np.int32), tokens * 0.0)
    seq_lens = np.array([draw(st.integers(1, 40)) for _ in range(size)])
    return lay_out(drafts, [7] * size, seq_lens, width, pad=99), seq_lens


def stock_input(rows, seq_lens, *, on_cpu):
    worker = object.__new__(ngram_worker.NGRAMWorker)
    worker.max_batch_size, worker.draft_token_num, _ = rows.mask.shape
    worker.device = "cpu"
    worker._init_preallocated_tensors()
    worker._prepare_draft_tokens = lambda _: (rows.table[0].ravel(), rows.mask.ravel().astype(int))
    lengths = torch.from_numpy(seq_lens)
    batch = mock.Mock(reqs=seq_lens, seq_lens=lengths, seq_lens_cpu=lengths)
    batch.forward_mode = ForwardMode.DECODE
    with mock.patch.multiple(
        ngram_worker,
        _is_cpu=on_cpu,
        assign_extend_cache_locs_func=mock.DEFAULT,
        prepare_mamba_track_for_verify=mock.DEFAULT,
    ):
        worker._prepare_for_speculative_decoding(batch)
    return batch.spec_info


@pytest.mark.parametrize("with_context", [True, False])
@given(batches())
def test_masks_and_links_equal_the_stock_workers(with_context, batch):
    ours = VerifyInput(*batch, "cpu", with_context=with_context)
    stock = stock_input(*batch, on_cpu=not with_context)
    for name, expected in vars(stock).items():
        actual = getattr(ours, name)
        if torch.is_tensor(expected):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=name)
            assert actual.is_contiguous()
        else:
            assert actual == expected


@given(batches())
def test_kv_is_moved_only_after_a_draft_that_branches(batch):
    rows, _ = batch
    move = mock.Mock()
    move_unless_chain(
        move, SimpleNamespace(spec_info=VerifyInput(*batch, "cpu", with_context=False))
    )
    assert move.called != (rows.mask == np.tri(rows.mask.shape[1])).all()
