"""The vector scan, against the plain definition of its ranking."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echodraft import DraftConfig
from echodraft.drafting import model as m
from echodraft.drafting.host.backend import HostBackend
from echodraft.drafting.host.corpus import Corpus


def plain_ranking(tokens):
    """(distance, match length) of the best matches."""
    padded, size, matches = np.array([-7] * m.WINDOW + tokens), len(tokens), []
    for end in range(1, size):
        equal = (padded[end : end + m.WINDOW] == padded[size:])[::-1]
        length = m.WINDOW if equal.all() else int(equal.argmin())
        similarity = (equal.sum() + equal[:8].sum()) * (size - end <= m.SIMILARITY_SPAN)
        if length:
            matches.append((length, similarity, end))
    return [(size - end, length) for length, _, end in sorted(matches)[::-1][: m.RANKED_MATCHES]]


def scanned_ranking(tokens):
    backend = HostBackend(DraftConfig(memory_mb=0))
    backend.start("r", tokens, "")
    backend.propose(["r"], 0, 1)
    request = backend.state.requests[backend._req_index("r")]
    count = (int(request["matches"]) % (1 << m.RANKED_MATCHES)).bit_count()
    return list(zip(request["distance"][:count], request["match_length"][:count], strict=True))


@given(st.lists(st.integers(0, 2), max_size=40), st.integers(1, 12), st.lists(st.integers(0, 2)))
def test_short_histories(period, repeats, tail):
    tokens = period * repeats + tail
    assert scanned_ranking(tokens) == plain_ranking(tokens)


@pytest.mark.parametrize("vocab", [2, 5, 40, 700])
def test_histories_beyond_the_similarity_span(vocab):
    tokens = np.random.default_rng(vocab).integers(vocab, size=3 * m.SIMILARITY_SPAN).tolist()
    assert scanned_ranking(tokens) == plain_ranking(tokens)


def draft_with(corpora, prompt):
    backend = HostBackend(DraftConfig(memory_mb=0))
    backend.set_corpora(corpora)
    backend.start("r", prompt, "")
    return backend.propose(["r"], 0.1, 8).split()[0].tokens


@given(st.integers(0, 199_900))
def test_a_corpus_is_found_from_any_place(start):
    passage = TEXT[start : start + 48].tolist()
    assert draft_with([OTHER, CORPUS], passage[:40])[:4] == passage[40:44]


TEXT = np.random.default_rng(0).integers(30, size=200_000)
CORPUS, OTHER = Corpus(TEXT), Corpus(TEXT[::-1] + 1)


def test_a_draft_ends_with_its_document():
    corpus = Corpus([*range(50), -(2**31), *range(50, 100)])
    assert draft_with([corpus], list(range(47))) == [47, 48, 49]
    assert draft_with([corpus], list(range(50, 98))) == [98, 99]


@pytest.mark.parametrize("tokens", [[], [-1], [3]])
def test_a_tiny_corpus_is_harmless(tokens):
    assert draft_with([Corpus(tokens)], [1, 2, 3]) == []
