"""Our verify inputs, against what the stock worker builds for an accelerator."""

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
from echodraft.plugin.sglang.worker.verify_input import from_chains, from_host

NO_LENGTHS = torch.zeros(1, dtype=torch.int32)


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


def assert_same_input(ours, stock):
    for name, expected in vars(stock).items():
        actual = getattr(ours, name)
        if torch.is_tensor(expected):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=name)
            assert actual.is_contiguous()
        else:
            assert actual == expected


@pytest.mark.parametrize("with_context", [True, False])
@given(batches())
def test_masks_and_links_equal_the_stock_workers(with_context, batch):
    rows, seq_lens = batch
    ours = from_host(rows, NO_LENGTHS, seq_lens if with_context else None)
    assert_same_input(ours, stock_input(rows, seq_lens, on_cpu=not with_context))


@pytest.mark.parametrize("spare_tokens", [None, 0, 9])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 12))
def test_chains_built_on_the_device_equal_the_stock_workers(spare_tokens, lengths, width):
    """The host knows only a bound on the contexts, so their mask may have room to spare."""
    seq_lens, size = np.array(lengths), len(lengths)
    tokens = np.arange(size * (width - 1), dtype=np.int32).reshape(size, -1)
    parents = np.tile(np.arange(-1, width - 2, dtype=np.int32), (size, 1))
    drafts = DraftBatch(np.full(size, width - 1), tokens, parents, tokens * 0.0)
    rows = lay_out(drafts, [7] * size, seq_lens, width, pad=99)
    bound = None if spare_tokens is None else sum(lengths) + spare_tokens
    ours = from_chains(
        torch.from_numpy(rows.table[0]), NO_LENGTHS, torch.tensor(lengths), 99, bound
    )
    stock = stock_input(rows, seq_lens, on_cpu=bound is None)
    used = len(stock.custom_mask)
    assert len(ours.custom_mask) == used + width * (spare_tokens or 0)
    ours.custom_mask = ours.custom_mask[:used]
    assert_same_input(ours, stock)


def test_padding_stays_within_the_models_positions():
    ours = from_chains(
        torch.zeros(1, 4, dtype=torch.int64), NO_LENGTHS, torch.tensor([8]), 10, None
    )
    assert ours.positions.tolist() == [8, 9, 9, 9]


@given(batches())
def test_an_input_knows_whether_a_draft_branches(batch):
    rows, _ = batch
    ours = from_host(rows, NO_LENGTHS, None)
    assert ours.is_chain == (rows.mask == np.tri(rows.mask.shape[1])).all()
