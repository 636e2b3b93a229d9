"""The graphs of the narrower widths: how many, where they live, and when they go."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from echodraft.plugin.sglang.graph_sizes import narrow_batch_sizes
from echodraft.policy.widths import verify_widths
from tests.rigs.models import save_tiny_model
from tests.rigs.sglang_scheduler import Engine, forked
from tests.rigs.tiny_language import prompt_ids

PROMPTS = [prompt_ids(length, seed=length) for length in (5, 30, 70)]
TOKENS = 30
OPTIONS = {"features": ("attention", "graphs"), "env": {"ECHODRAFT_TOKEN_COST": "0.1"}}


@given(
    widest=st.integers(2, 32),
    sizes=st.sets(st.integers(1, 64), min_size=1, max_size=24),
    alignment=st.sampled_from([1, 2, 8]),
    padded=st.booleans(),
)
def test_the_sizes_stay_within_the_stock_graphs(widest, sizes, alignment, padded):
    stock = sorted({size * (1 if size * widest % alignment == 0 else alignment) for size in sizes})
    chosen = narrow_batch_sizes(verify_widths(widest), stock, alignment=alignment, padded=padded)
    assert sum(map(len, chosen.values())) <= len(stock)
    assert 1 in chosen or alignment > 1
    for width, kept in chosen.items():
        assert stock[-1] <= kept[-1] <= stock[-1] * widest / width
        assert all(size * width % alignment == 0 for size in kept)
        assert padded or kept == stock


def test_a_lone_request_with_no_draft_is_the_last_to_be_padded():
    assert narrow_batch_sizes([1, 2, 5, 12], [1, 2, 3, 4]) == {1: [1, 4], 2: [4], 5: [4]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has a sliding window of 8 tokens, which all but one prompt exceed."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), "sliding-window")


def decode_plainly(model):
    return Engine(model).generate(PROMPTS, TOKENS)


@pytest.fixture(scope="module")
def expected(model):
    return forked(decode_plainly, model, features=("attention",))


def start(model, **fields):
    fields = {"max_running_requests": 8, "cuda_graph_max_bs_decode": 8, **fields}
    return Engine(model, speculative_algorithm="NGRAM", **fields)


def graph_backends(engine):
    backends = {}
    for width in engine.worker._graphs.widths:
        with engine.worker._graphs.use(width):
            backends[width] = engine.model_runner.decode_cuda_graph_runner.backend
    return backends


def serve_and_recapture(model):
    engine = start(model)
    result = SimpleNamespace(output=engine.generate(PROMPTS, TOKENS), steps=engine.steps)
    old = graph_backends(engine)
    result.sizes = {width: sorted(key.size for key in old[width]._graphs) for width in old}
    result.pools = {backend._pool for backend in old.values()}
    result.line, result.usage = engine.start_line, engine.worker.graph_memory_usage
    engine.model_runner.recapture_decode_cuda_graph()
    result.output_after = engine.generate(PROMPTS, TOKENS)
    result.graphs_left = sum(len(backend._graphs) for backend in old.values())
    result.widths_after = set(graph_backends(engine))
    return result


@pytest.fixture(scope="module")
def served(model):
    return forked(serve_and_recapture, model, **OPTIONS)


def test_a_sliding_window_model_gives_plain_decodings_tokens(served, expected):
    assert served.output == expected
    assert sum(count - 1 for _, accepted in served.steps for count in accepted) > TOKENS
    assert "chains on torch_native" in served.line


def test_the_narrower_widths_add_as_many_graphs_as_stock_has_and_say_so(served):
    assert served.sizes == {1: [1, 8], 2: [1, 4, 8], 5: [1, 4, 8], 12: list(range(1, 9))}
    assert "graphs on, 8 graphs and " in served.line
    assert f"{served.usage['target_verify']:.2f} GiB on the device" in served.line


def test_all_widths_capture_into_one_pool(served):
    assert len(served.pools) == 1


def test_a_recapture_frees_the_old_graphs(served, expected):
    assert (served.graphs_left, served.widths_after) == (0, {1, 2, 5, 12})
    assert served.output_after == expected


def serve_with_a_failing_capture(model, failing):
    from sglang_cpu_rig.graphs import RecordingBackend

    capture, failed = RecordingBackend.capture_one, []

    def capture_or_fail(backend, shape_key, *args, **kwargs):
        if backend._width in failing and shape_key.size == 1:
            failed.append(backend)
            raise RuntimeError("the kernel refuses this mask")
        capture(backend, shape_key, *args, **kwargs)

    RecordingBackend.capture_one = capture_or_fail
    engine = start(model)
    output = engine.generate(PROMPTS, TOKENS)
    assert not any(backend._graphs for backend in failed)
    return output, {width for width, _ in engine.steps}, engine.start_line


@pytest.mark.parametrize(
    ("failing", "left"), [({1}, "verify widths 2/5/12"), ({1, 2, 5}, "fixed verify width 12")]
)
def test_a_width_that_fails_to_capture_is_dropped(model, expected, failing, left):
    options = OPTIONS | {"env": {"ECHODRAFT_TOKEN_COST": "0.6"}}  # some steps want no draft
    output, widths, line = forked(serve_with_a_failing_capture, model, failing, **options)
    assert output == expected
    assert min(widths) == min({2, 12} - failing)
    assert f"{left} (no width 1: " in line
    assert "the kernel refuses this mask" in line


def fail_to_capture_on_one_of_two_ranks(model):
    from sglang_cpu_rig.graphs import RecordingBackend

    from echodraft.plugin.sglang import graphs

    engine = start(model)
    two_ranks = SimpleNamespace(world_size=2, all_gather_object=lambda value: [value, None])
    with (
        mock.patch.object(RecordingBackend, "capture_one", side_effect=MemoryError("no room")),
        mock.patch.object(graphs, "get_parallel", return_value=SimpleNamespace(tp_group=two_ranks)),
        pytest.raises(RuntimeError) as failure,
    ):
        graphs.GraphsByWidth(engine.model_runner, (1, 12))
    return str(failure.value)


def test_among_several_ranks_a_failed_capture_stops_start_up(model):
    message = forked(fail_to_capture_on_one_of_two_ranks, model, **OPTIONS)
    assert re.search("at width 1: .*no room.*ECHODRAFT_TRIM=0", message)


def serve_with_gathered_buffers(model):
    from sglang.srt.model_executor.runner import base_cuda_graph_runner

    from echodraft.plugin.sglang import graphs

    for module in base_cuda_graph_runner, graphs:
        module.get_cuda_graph_batch_size_alignment = lambda **_: 8  # as at attention TP 8
    engine = start(model, max_running_requests=6, cuda_graph_max_bs_decode=6)
    sizes = {w: [key.size for key in each._graphs] for w, each in graph_backends(engine).items()}
    return engine.generate(PROMPTS, TOKENS), sizes


def test_batch_sizes_are_rounded_up_to_what_gathered_buffers_need(model, expected):
    output, sizes = forked(serve_with_gathered_buffers, model, **OPTIONS)
    assert output == expected
    assert sizes == {1: [8], 2: [8], 5: [8], 12: [6, 4, 2]}


def widths_around_the_memory_probe(model):
    engine = start(model)
    with mock.patch.object(type(engine.model_runner.token_to_kv_pool), "post_capture_active", True):
        engine.worker.prewarm_sampling()
    engine.generate([[40, 41, 42]], 3)
    return [width for width, _ in engine.steps]


def test_the_step_by_which_sglang_sizes_its_headroom_is_the_widest(model):
    options = OPTIONS | {"env": {"ECHODRAFT_TOKEN_COST": "0.9"}}
    assert forked(widths_around_the_memory_probe, model, **options) == [12, 1]
