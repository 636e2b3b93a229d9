from echodraft import DraftConfig, Drafter
from echodraft.drafting.preload import Preload
from echodraft.tools.replay.simulate import replay
from tests.texts import draft_for, generate, turns

TEXT = list(range(100, 140))


def warm(*requests, **settings):
    config = DraftConfig(**{"memory_mb": 1, "token_cost": 0} | settings)
    return Drafter(config, _preload=Preload.of(requests, 1 << 20))


def test_every_scope_drafts_from_it_but_not_from_another_scope():
    drafter = warm(([1, 2], TEXT))
    generate(drafter, range(200, 240), scope="a")
    for scope in "", "a", "b":
        assert draft_for(drafter, TEXT[:20], scope).tokens == TEXT[20:28]
    for scope in "", "b":
        assert max(draft_for(drafter, [*range(200, 220)], scope).tokens, default=0) < 200


def test_the_ends_of_its_prompts_are_context_and_never_drafted():
    drafter = warm((TEXT, [7, 8]), shape="tree")
    assert draft_for(drafter, TEXT).tokens[0] == 7
    assert set(draft_for(drafter, TEXT[:30]).tokens) <= {7, 8}


def test_ids_outside_the_vocabulary_are_not_drafted():
    assert max(draft_for(warm(([1], TEXT), vocab_size=123), TEXT[:20]).tokens) == 122


def test_clearing_the_memory_goes_back_to_it():
    drafter = warm(([1, 2], TEXT))
    before = draft_for(drafter, TEXT[:20])
    generate(drafter, TEXT[:20] + [5] * 20)
    assert draft_for(drafter, TEXT[:20]) != before
    drafter._backend.clear_memory()
    assert draft_for(drafter, TEXT[:20]) == before


def test_clearing_a_memory_that_nothing_taught_does_not_read_it_again(monkeypatch):
    drafter = warm(([1, 2], TEXT))
    generate(drafter, [5])
    drafter._backend.clear_memory()
    monkeypatch.delattr(Preload, "requests")
    drafter._backend.clear_memory()
    assert draft_for(drafter, TEXT[:20]).tokens == TEXT[20:28]


def test_live_traffic_overrules_it():
    drafter = warm(([1], [*TEXT, 7]))
    for _ in range(3):
        generate(drafter, [*TEXT, 8])
    assert draft_for(drafter, TEXT).tokens[0] == 8


def test_a_warm_start_is_about_as_good_as_never_having_stopped():
    past, future = turns(60, seed=1), turns(10, seed=2)
    config = DraftConfig(memory_mb=8)
    cold, veteran = Drafter(config), Drafter(config)
    replay(veteran, past)
    preloaded = warm(*((t.prompt, t.output) for t in past), memory_mb=8, token_cost=0.1)
    slow, best, ours = (replay(d, future).speedup(0.1) for d in (cold, veteran, preloaded))
    assert ours > 1.05 * slow
    assert ours > 0.95 * best
