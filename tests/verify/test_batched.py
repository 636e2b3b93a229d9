from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from echodraft.drafting.layout import link_nodes
from echodraft.verify import decide
from echodraft.verify.batched import accept, draw, parents_from_links
from echodraft.verify.sampling import truncate

# A Markov chain over three tokens stands in for a model.
MODEL = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.5, 0.0, 0.5]], dtype=torch.float64)


def uniforms_that_give(row, draft, drawn):
    """The two uniforms of `decide` that stand for one point in the drawn token's share of `row`.

    The shares are laid round a circle, starting with the draft's.
    """
    point = row[:drawn].sum() + row[drawn] / 2
    rest = point - row[draft] * (drawn > draft)
    return (point - row[:draft].sum()) % 1, 0 if drawn == draft else rest / (1 - row[draft])


@given(st.integers(0, 10_000))
def test_on_chains_it_agrees_with_decide(seed):
    torch.manual_seed(seed)
    size, width = 16, 7
    probs = (2 * torch.randn(size, width, 4, dtype=torch.float64)).softmax(dim=-1)
    tokens, lengths = probs.argmax(dim=-1).roll(1, dims=1), torch.randint(1, width, (size,))
    nodes = torch.arange(width)
    draws = draw(probs, torch.empty_like(probs).exponential_())
    path, accept_lens = accept(tokens, torch.where(nodes <= lengths[:, None], nodes - 1, -1), draws)
    for index, length in enumerate(lengths.tolist()):
        rows, drafts, drawn = (
            probs[index].numpy(),
            tokens[index, 1:][:length].tolist(),
            draws[index].tolist(),
        )
        uniforms = np.array(list(map(uniforms_that_give, rows, drafts, drawn))).T
        expected, count = decide(rows, None, drafts, *uniforms), int(accept_lens[index])
        assert count == expected.accepted + 1
        assert path[index].tolist() == [*range(count), *[-1] * (width - count)]
        assert tuple(drawn[: min(count, length)]) == expected.emitted


SHAPES = {
    "chain": ([0, 1, 2], [0, 1, 2]),
    "tree": ([0, 1, 0, 2, 2], [0, 0, 1, 1, 2]),
    "twin siblings": ([0, 0, 0, 1], [0, 0, 2, 2]),
    "padding only": ([0, 0], [-1, -1]),
}


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_emitted_sequences_follow_the_target(shape, seeded):
    torch.manual_seed(0)
    size, length = 20_000, 4
    drafts, parents = SHAPES[shape]
    depths = [0]
    for parent in parents:
        depths.append(depths[max(parent, 0)] + 1)
    texts = [[0] for _ in range(size)]
    # As with a seed: nodes at one depth share their noise, and so do steps that overlap.
    noise_by_position = torch.empty(size, 5 * length, 3).exponential_()
    for _ in range(length):
        tokens = torch.tensor([[text[-1], *drafts] for text in texts])
        probs = MODEL[tokens]
        positions = torch.tensor([len(text) for text in texts])[:, None] + torch.tensor(depths)
        noise = (
            noise_by_position[torch.arange(size)[:, None], positions]
            if seeded
            else torch.empty_like(probs).exponential_()
        )
        draws = draw(probs, noise)
        path, _ = accept(tokens, torch.tensor([-1, *parents]).expand(size, -1), draws)
        for text, row, nodes in zip(texts, draws.tolist(), path.tolist(), strict=True):
            text += [row[node] for node in nodes if node >= 0]
    counts = Counter(tuple(text[: length + 1]) for text in texts)
    expected = {
        (0, *text): size * float(MODEL[[0, *text[:-1]], text].prod())
        for text in product(range(3), repeat=length)
    }
    possible = {text: count for text, count in expected.items() if count}
    assert set(counts) <= set(possible)
    chi_square = sum((counts[text] - count) ** 2 / count for text, count in possible.items())
    assert chi_square < len(possible) + 4 * (2 * len(possible)) ** 0.5


@given(st.integers(1, 17).flatmap(lambda n: st.tuples(*(st.integers(-1, i - 1) for i in range(n)))))
def test_parents_are_recovered_from_links(parents):
    table = np.empty((5, 1, len(parents)), np.int64)
    link_nodes(np.array([parents]), np.zeros(1, np.int64), table)
    assert parents_from_links(*torch.from_numpy(table[3:])).tolist() == [list(parents)]


def test_nothing_waits_for_the_device():
    """Tensors on the meta device have no values, so any read of one raises."""
    with torch.device("meta"):
        rows, limits = torch.empty(2, 5, dtype=torch.int64), torch.empty(10)
        probs = truncate(torch.empty(10, 9), limits, limits, limits, keep=4)
        draws = draw(probs, torch.empty_like(probs)).view(2, 5)
        assert accept(rows, parents_from_links(rows, rows), draws).path.shape == (2, 5)
