"""Throw-away scopes: they share nothing with strangers, and push out no one else's text."""

import numpy as np
import pytest

from echodraft import Drafter
from echodraft.drafting.config import ServerConfig, throwaway_sets
from echodraft.drafting.preload import Preload
from echodraft.drafting.scopes import Throwaway, choose_scope

CONFIG = ServerConfig(memory_mb=0.05, token_cost=0)
SENTENCE, PRELOADED = [*range(100, 140)], [*range(200, 240)]


def write(drafter, tokens, scope):
    drafter.start("writer", [], scope)
    drafter.extend("writer", tokens)
    drafter.finish("writer")
    drafter.propose([])


def continues(drafter, text, scope):
    drafter.start("reader", text[:32], scope)
    [draft] = drafter.propose(["reader"])
    drafter.finish("reader")
    return draft.tokens == text[32:]


def flood(drafter, scope_of):
    texts = np.random.default_rng(0).integers(1000, 9000, (200, 100))
    for number, text in enumerate(texts):
        write(drafter, text, scope_of(str(number)))


def test_only_a_salt_or_the_flag_gives_a_lasting_scope():
    def scope(salt, share, namespace=None, owner="a"):
        return choose_scope(salt, namespace, share, lambda: owner)

    for salt in None, "":
        assert isinstance(scope(salt, False), Throwaway)
        assert scope(salt, False) != scope(salt, False, owner="b")
        assert scope(salt, True) == scope(None, True, owner="b") != scope(salt, True, "adapter")
    assert scope("x", False) == scope("x", True, owner="b") != scope("y", False)
    assert not isinstance(scope("x", False), Throwaway)


def test_a_throwaway_scope_drafts_from_its_own_text_alone():
    drafter = Drafter(CONFIG)
    write(drafter, SENTENCE, Throwaway("a"))
    assert continues(drafter, SENTENCE, Throwaway("a"))
    assert not any(continues(drafter, SENTENCE, scope) for scope in (Throwaway("b"), "a", ""))


@pytest.mark.parametrize(("kind", "survives"), [(Throwaway, True), (str, False)])
def test_throwaway_scopes_push_out_neither_a_tenants_text_nor_the_preloaded(kind, survives):
    drafter = Drafter(CONFIG, _preload=Preload.of([([], PRELOADED)], 100))
    write(drafter, SENTENCE, "tenant")
    lasting = slice(-throwaway_sets(CONFIG))
    before = drafter._backend.export_memory().memory[lasting]
    flood(drafter, kind)
    assert np.array_equal(drafter._backend.export_memory().memory[lasting], before) == survives
    assert continues(drafter, SENTENCE, "tenant") == survives
    assert continues(drafter, PRELOADED, Throwaway("new")) == survives


def test_the_text_of_finished_throwaway_scopes_makes_room_for_new_ones():
    drafter = Drafter(CONFIG)
    flood(drafter, Throwaway)
    write(drafter, SENTENCE, Throwaway("new"))
    assert continues(drafter, SENTENCE, Throwaway("new"))
