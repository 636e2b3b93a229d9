"""A copy or a pickle of a drafter shares nothing with it."""

import pickle
import subprocess
import sys

import pytest

from echodraft import DraftConfig, Drafter
from echodraft.drafting import drafter as drafter_module
from echodraft.drafting.host.corpus import Corpus
from echodraft.drafting.host.grow import propose
from tests.rigs import copies
from tests.texts import draft_for


@pytest.mark.parametrize("way", copies.WAYS)
def test_a_copy_outlives_the_originals_requests(way):
    copies.check_independent(way, "host")
    assert len(propose.signatures) == 1  # its arrays needed no other compilation


@pytest.mark.parametrize("way", copies.WAYS)
def test_a_copy_has_corpora_of_its_own(way):
    original, corpus = Drafter(DraftConfig(memory_mb=0)), Corpus(range(100))
    original._backend.set_corpora([corpus])
    duplicate = copies.WAYS[way](original)
    corpus._tokens.fill(7)
    assert draft_for(duplicate, range(40)).tokens[:2] == [40, 41]


def test_a_pickle_works_in_another_process():
    script = """
import pickle, sys
from tests.rigs.copies import carry_on
print(carry_on(pickle.load(sys.stdin.buffer)))
"""
    drafter = copies.busy_drafter("host")
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(drafter))
    assert output.decode().strip() == str(copies.carry_on(drafter))


def test_another_versions_pickle_is_refused(monkeypatch):
    data = pickle.dumps(copies.busy_drafter("host"))
    monkeypatch.setattr(drafter_module, "source_digest", lambda _: "another")
    with pytest.raises(ValueError, match="another version"):
        pickle.loads(data)
