"""The engine-free half of the self-check. The adapters' tests plant faults in the real engines."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.self_check import check
from echodraft.plugin.self_check.driver import PLAIN, Form, Kind, Sampling
from echodraft.plugin.self_check.verdict import Shapes, Verdict
from echodraft.policy.shape import Server, Shape
from tests.rigs.paper_engine import PaperEngine

ALL = Shapes((3, 7, 17), ragged=True, trees=True, beside_prefill=True)
FIXED, NONE = Shapes((9,)), Shapes(())
BFLOAT16 = {"noise": 0.01, "rounding": 2**-7}


def run(engine, shapes=ALL):
    verdict = check.run(engine, shapes)
    assert verdict.steps == len(engine.log) <= 300
    assert not engine.running
    return verdict


def where(name, condition):
    return lambda kind, row, move: name if kind != PLAIN and condition(kind, row, move) else None


@pytest.mark.parametrize("shapes", [ALL, FIXED])
def test_a_right_engine_meets_every_kind_with_drafts_that_end_at_every_place(shapes):
    verdict, accepted = run(engine := PaperEngine(), shapes), defaultdict(set)
    assert (verdict.shapes, verdict.faults) == (shapes, ())
    assert verdict.summary().startswith(f"the self-check passed in {verdict.steps} steps")
    for kind, _, _, answers in engine.log:
        accepted[kind] |= {len(answer.tokens) for answer in answers}
    assert accepted.keys() == {PLAIN, *shapes.kinds()}
    for kind in shapes.kinds():
        if kind.form in (Form.UNIFORM, Form.RAGGED) and not kind.beside_prefill:
            assert accepted[kind] == {*range(1, kind.width + 1)}, kind
    assert {each.sampling for _, _, prefills, _ in engine.log for each in prefills} == {*Sampling}


FAULTS = {
    "one width": (
        where("logits", lambda kind, *_: kind[:2] == (Form.UNIFORM, 7)),
        ALL._replace(widths=(3, 17), ragged=False),
    ),
    "the last row of the widest, with no graph": (
        where("logits", lambda kind, row, _: row == 16 and kind.eager),
        ALL._replace(widths=(3, 7), ragged=False),
    ),
    "a ragged step's requests with no draft": (
        where("logits", lambda _, __, move: len(move.tokens) == 1),
        ALL._replace(ragged=False),
    ),
    "beside a prefill": (
        where("nan", lambda kind, *_: kind.beside_prefill),
        ALL._replace(beside_prefill=False),
    ),
    "the KV move": (where("unmoved", lambda *_: True), ALL._replace(trees=False)),
    "stale KV": (where("stale", lambda *_: True), NONE),
    "the state after a rejection": (where("state", lambda *_: True), NONE),
    "acceptance": (where("accepted", lambda _, row, __: row == 2), NONE),
    "past the window": (where("logits", lambda _, row, move: move.position >= 32), NONE),
}


@pytest.mark.parametrize("rounding", [{}, BFLOAT16, BFLOAT16 | {"ties": 0.1}], ids=str)
@pytest.mark.parametrize(("fault", "left"), FAULTS.values(), ids=FAULTS)
def test_a_fault_drops_its_shapes_and_no_others(fault, left, rounding):
    verdict = run(PaperEngine(fault, **rounding))
    assert verdict.shapes == left
    assert "ECHODRAFT_SELF_CHECK" in verdict.summary()


def test_the_line_names_the_steps_that_were_wrong_and_what_is_left():
    summary = run(PaperEngine(FAULTS["one width"][0])).summary()
    assert "steps of width 7 give logits that are" in summary
    assert "widths 3, 17; trees; drafts beside a prefill" in summary


def test_a_wrong_draft_that_the_engine_cuts_short_ends_all_drafting():
    verdict = run(PaperEngine(where("logits", lambda _, __, move: len(move.tokens) < 9)), FIXED)
    assert verdict.shapes == NONE
    assert "with a draft cut short" in str(verdict.refusal("its width is fixed"))


def test_a_fault_that_needs_a_change_of_width_is_found():
    widths = {}

    def after_another_width(kind, row, move):
        is_wrong = 1 < widths.get((move.request, move.position), 0) != kind.width > 1
        widths.update({(move.request, move.position + n + 1): kind.width for n in range(row + 1)})
        return "logits" if is_wrong else None

    engine = PaperEngine(after_another_width)
    engine.finish = lambda: widths.clear() or engine.running.clear()
    verdict = run(engine, Shapes((3, 7), ragged=True))
    assert verdict.shapes == NONE
    assert "in turn" in verdict.summary()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ties", [0.02, 0.1, 0.4])
def test_near_ties_among_experts_raise_no_alarm(ties, seed):
    assert run(PaperEngine(ties=ties, seed=seed, **BFLOAT16)).faults == ()


def test_short_prompts_that_run_on_a_wrong_verify_kernel_do_not_pass_for_rounding():
    engine = PaperEngine(where("logits", lambda *_: True), **BFLOAT16)
    engine.wrong_prompts = range(2, 18)
    with pytest.raises(StartupError, match="prompts of up to 17 tokens give logits that are"):
        check.run(engine, ALL)


def test_long_prompts_that_differ_from_decoding_do_not_pass_for_rounding():
    engine = PaperEngine(FAULTS["past the window"][0], boundaries=(8,), **BFLOAT16)
    engine.wrong_prompts = range(9, 99)
    assert run(engine).tolerance < 0.15


@pytest.mark.parametrize("boundary", [16, 128])
def test_every_kind_accepts_a_draft_across_the_first_boundary(boundary):
    shapes = Shapes((2, 4, 8, 17), ragged=True)
    run(engine := PaperEngine(boundaries=(boundary,)), shapes)
    crossed = {
        kind
        for kind, decodes, _, answers in engine.log
        for each, answer in zip(decodes, answers, strict=True)
        if each.position < boundary < each.position + len(answer.tokens)
    }
    assert crossed == {*shapes.kinds()}


@pytest.mark.parametrize("requests", [4, 5, 64])
@pytest.mark.parametrize("widest", [2, 4, 9, 17])
def test_a_request_that_has_just_accepted_a_draft_has_none_beside_a_full_width_prompt(
    widest, requests
):
    shapes = Shapes((widest,), ragged=True, beside_prefill=True)
    run(engine := PaperEngine(requests=requests, boundaries=(64,)), shapes)
    kinds = set()
    for (_, before, _, answers), (kind, decodes, prefills, _) in pairwise(engine.log):
        accepted = {e.request for e, a in zip(before, answers, strict=False) if len(a.tokens) > 1}
        has_no_draft = any(len(e.tokens) == 1 and e.request in accepted for e in decodes)
        if has_no_draft and any(len(each.prompt) == widest for each in prefills):
            kinds.add(kind)
    assert kinds == {kind for kind in shapes.kinds() if kind.beside_prefill}


def test_a_fault_in_the_last_row_of_a_lone_request_is_found():
    engine = PaperEngine(where("logits", lambda _, row, __: row == 16 and len(engine.running) == 1))
    assert run(engine).shapes == ALL._replace(widths=(3, 7), ragged=False)


@pytest.mark.parametrize(
    ("requests", "graphs", "size"),
    [(64, {1, 2, 4, 8}, 5), (64, range(1, 9), 9), (4, {1, 2, 4}, 3), (8, range(1, 9), 5)],
)
def test_the_batch_has_a_size_that_its_graphs_must_pad(requests, graphs, size):
    run(engine := PaperEngine(requests=requests, graph_sizes=frozenset(graphs)))
    assert max(len(decodes) for _, decodes, _, _ in engine.log) == size


@pytest.mark.parametrize("name", ["stale KV", "the state after a rejection", "acceptance"])
def test_a_wide_step_is_checked_after_a_rejection_too(name):
    assert run(PaperEngine(FAULTS[name][0]), Shapes((32, 64))).shapes == NONE


def test_a_model_with_no_finite_logits_is_checked_on_tokens_alone():
    assert "on tokens alone" in run(PaperEngine(noise=float("nan"))).summary()
    assert run(PaperEngine(FAULTS["acceptance"][0], noise=float("nan"))).shapes == NONE


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    widths=st.lists(st.integers(2, 20) | st.sampled_from([64, 256]), min_size=1, max_size=8),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    requests=st.integers(1, 8),
    step_tokens=st.integers(4, 300),
    draft_rows=st.integers(2, 300),
    context=st.integers(8, 300),
    cache_tokens=st.integers(16, 1000),
    boundaries=st.lists(st.integers(1, 140), max_size=2).map(tuple),
)
def test_it_keeps_within_any_limits(widths, flags, **limits):
    shapes = Shapes(tuple(sorted({*widths})), *flags)
    assert run(PaperEngine(**limits), shapes).faults == ()


def test_one_request_at_a_time_is_enough():
    assert run(PaperEngine(FAULTS["stale KV"][0], requests=1)).shapes == NONE


def test_ranks_take_the_same_steps_whichever_of_them_sees_the_fault():
    """The first is a pipeline stage with no logits."""
    engines = [PaperEngine(), PaperEngine(), PaperEngine(FAULTS["one width"][0])]
    barrier, values, step = threading.Barrier(3, timeout=30), [None] * 3, engines[0].step
    engines[0].step = lambda *arguments: step(*arguments) and None

    def gather(rank, value):
        values[rank] = value
        barrier.wait()
        gathered = [*values]
        barrier.wait()
        return gathered

    for rank, engine in enumerate(engines):
        engine.gather = lambda value, rank=rank: gather(rank, value)
    with ThreadPoolExecutor(3) as ranks:
        [verdict] = {*ranks.map(run, engines)}
    assert verdict.shapes == FAULTS["one width"][1]


def test_a_step_that_raises_stops_start_up_with_its_kind_and_the_way_out():
    engine = PaperEngine(where("", lambda kind, *_: 1 / (kind.form is not Form.RAGGED)))
    with pytest.raises(StartupError, match=r"ragged steps failed with ZeroDiv.*SELF_CHECK=0"):
        check.run(engine, ALL)


def test_a_verdict_narrows_the_planners_server():
    server = Server(Shape.DEVICE, (1, 3, 7, 17), 8, {1: [1], 3: [1], 7: [1]}, {16: 8})
    assert Verdict(ALL, (), 1, 0.1).narrow(server) == server
    left = ALL.without(Kind(Form.UNIFORM, 7)).without(Kind(Form.RAGGED, 17, beside_prefill=True))
    narrowed = Verdict(left, ("a fault",), 1, 0.1).narrow(server)
    assert (narrowed.shape, narrowed.widths) == (Shape.UNIFORM, (1, 3, 17))
    assert (narrowed.uniform_graphs.keys(), narrowed.drafts_beside_prefill) == ({1, 3}, False)
