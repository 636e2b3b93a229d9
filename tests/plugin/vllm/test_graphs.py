"""The graphs that we add to vLLM's, by its real sizing code at each GPU's defaults."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.config.compilation import CUDAGraphCaptureDefaults, CUDAGraphMode
from vllm.platforms import current_platform

from echodraft.plugin.vllm.graphs import add_narrow_graphs, graph_widths, share_out_graphs
from echodraft.policy.widths import verify_widths
from tests.rigs.vllm_worker import graph_manager, make_config

# The most requests, the token budget, and the platform's limits on graphs.
DEVICES = {
    "A100": (256, 2048, CUDAGraphCaptureDefaults()),
    "H100": (1024, 8192, CUDAGraphCaptureDefaults()),
    "B200": (1024, 16384, CUDAGraphCaptureDefaults(1024, 8192, 1024, 8192)),
    "small": (4, 2048, CUDAGraphCaptureDefaults()),
}


def managers(monkeypatch, device, speculative, loras=None):
    """Stock speculation's, and ours."""
    requests, tokens, limits = DEVICES[device]
    monkeypatch.setattr(current_platform, "get_cudagraph_capture_defaults", lambda config: limits)
    sizes = {"max_num_seqs": requests, "max_num_batched_tokens": tokens}
    stock, ours = (
        graph_manager(monkeypatch, make_config(speculative | method, True, **sizes), loras)
        for method in ({"method": "suffix"}, {})
    )
    add_narrow_graphs(ours, verify_widths(speculative["num_speculative_tokens"] + 1))
    return stock, ours


def full_graphs(manager):
    return manager._capture_descs[CUDAGraphMode.FULL]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("length", "loras"), [(1, None), (3, None), (8, None), (8, [0, 2])])
def test_at_most_twice_stocks_graphs_and_none_larger(monkeypatch, device, length, loras):
    stock, ours = managers(monkeypatch, device, {"num_speculative_tokens": length}, loras)
    assert set(full_graphs(stock)) < set(full_graphs(ours))
    assert len(set(full_graphs(ours))) == len(full_graphs(ours)) <= 2 * len(full_graphs(stock))
    sizes = [graph.num_tokens for graph in full_graphs(ours)]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == full_graphs(stock)[0].num_tokens
    for name in "cudagraph_capture_sizes", "prefill_cudagraph_capture_token_sizes":
        assert getattr(ours.compilation_config, name) == getattr(stock.compilation_config, name)

    widths = verify_widths(length + 1)
    for requests in range(1, DEVICES[device][0] + 1):
        fitting = [width for width in widths if requests * width <= sizes[0]]
        assert graph_widths(ours, widths, requests) == fitting


@pytest.mark.parametrize("device", ["A100", "H100", "B200"])
def test_a_step_with_no_draft_is_padded_little(monkeypatch, device):
    _, ours = managers(monkeypatch, device, {"num_speculative_tokens": 7})
    for requests in range(1, min(DEVICES[device][0], 512) + 1):
        padded = ours.dispatch(requests, requests, 1, 0).num_tokens
        assert padded <= 1.1 * requests + 24


def test_a_schedule_by_batch_size_limits_the_widths(monkeypatch):
    schedule = {"num_speculative_tokens_per_batch_size": [[1, 2, 5], [3, 4, 2]]}
    _, ours = managers(monkeypatch, "small", {"num_speculative_tokens": 8, **schedule})
    assert graph_widths(ours, range(1, 10), 2) == [1, 2, 3, 4, 6]
    assert graph_widths(ours, range(1, 10), 4) == [1, 2, 3]


@given(st.dictionaries(st.integers(1, 16), st.integers(1, 2000)), st.integers(1, 100))
def test_each_width_reaches_its_largest_batch_within_the_budget(max_requests, budget):
    sizes = share_out_graphs(max_requests, budget)
    assert sum(map(len, sizes.values())) <= budget
    assert [*sizes] == sorted(max_requests)[:budget]
    assert all(sizes[width][-1] == max_requests[width] for width in sizes)
