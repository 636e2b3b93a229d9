import numpy as np

from echodraft.drafting.draft import DraftBatch
from echodraft.drafting.layout import lay_out

# The first draft is 10 -> (11, 13) beside 12. The second is one token.
DRAFTS = DraftBatch(
    lengths=np.array([4, 1], np.int32),
    tokens=np.array([[10, 11, 12, 13], [20, 0, 0, 0]], np.int32),
    parents=np.array([[-1, 0, -1, 0], [-1, 0, 0, 0]], np.int32),
    probabilities=np.array([[0.5, 0.25, 0.25, 0.125], [0.5, 0, 0, 0]]),
)
SEQ_LENS = np.array([100, 7])


def test_a_tree_and_a_padded_chain():
    rows = lay_out(DRAFTS, [1, 2], SEQ_LENS, width=5, pad=99)
    tokens, positions, index, first_child, next_sibling = rows.table.tolist()
    assert tokens == [[1, 10, 11, 12, 13], [2, 20, 99, 99, 99]]
    assert positions == [[100, 101, 102, 101, 102], [7, 8, 9, 10, 11]]
    assert index == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert first_child == [[1, 2, -1, -1, -1], [1, 2, 3, 4, -1]]
    assert next_sibling == [[-1, 3, 4, -1, -1], [-1] * 5]
    assert [np.flatnonzero(row).tolist() for row in rows.mask[0]] == [
        [0],
        [0, 1],
        [0, 1, 2],
        [0, 3],
        [0, 1, 4],
    ]
    assert (rows.mask[1] == np.tri(5)).all()
    assert not rows.is_chain


def test_a_narrower_width_keeps_a_prefix():
    rows = lay_out(DRAFTS, [1, 2], SEQ_LENS, width=3, pad=99)
    assert rows.table[0].tolist() == [[1, 10, 11], [2, 20, 99]]
    assert rows.is_chain


def test_no_draft():
    rows = lay_out(DraftBatch.empty(2), [1, 2], SEQ_LENS, width=1, pad=99)
    assert rows.table[:, :, 0].tolist() == [[1, 2], [100, 7], [0, 1], [-1, -1], [-1, -1]]


def test_truncation():
    first, second = DRAFTS.truncated([2, -1]).split()
    assert (first.tokens, second.tokens) == ([10, 11], [])
    assert DRAFTS.truncated([2, -1]).probabilities.sum() == 0.75
