"""The pretend Ascend's graphs must be as strict as `torch_npu`'s, or they would hide faults."""

import pytest
import torch
from torch_npu import graphs


@pytest.fixture
def captured():
    """A graph whose attention gives the mean of the values 0, 1, 2... up to the KV length."""
    from sgl_kernel_npu.operators.attention import fused_infer_attention_score_v2

    values, lengths = torch.arange(128.0).view(1, 128, 1), [1]
    with torch.npu.graph(graph := torch.npu.NPUGraph(), auto_dispatch_capture=True):
        mean, _ = fused_infer_attention_score_v2(
            torch.zeros(1, 1, 1),
            values,
            values,
            num_query_heads=1,
            num_key_value_heads=1,
            input_layout="TND",
            softmax_scale=1.0,
            block_table=torch.zeros(1, 1, dtype=torch.int32),
            block_size=128,
            actual_seq_qlen=[1],
            actual_seq_kvlen=lengths,
        )
    lengths[0] = 9  # the graph has its own copy
    return graph, mean


@pytest.mark.parametrize(
    ("name", "expected"), [("actual_seq_kvlen", 2), ("actual_seq_lengths_kv", 0)]
)
def test_lengths_change_only_by_an_update_under_their_own_name(captured, name, expected):
    graph, mean = captured
    graph.update(cpu_update_input=[{name: [5]}])
    graph.replay()
    assert mean.item() == pytest.approx(expected)


def test_a_replay_with_no_update_fails(captured, monkeypatch):
    monkeypatch.setattr(graphs, "_UPDATE_SECONDS", 0)
    with pytest.raises(RuntimeError, match="no update came"):
        captured[0].replay()


def test_a_replay_reads_only_the_captured_memory():
    static = torch.ones(2)
    inputs = {"x": static}
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        largest, _ = (2 * inputs["x"]).max(dim=0)
    inputs["x"] = torch.full((2,), 7.0)
    static.fill_(3)
    graph.replay()
    assert largest == 6
