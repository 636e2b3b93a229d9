"""Load the plugins as a server does, and take SGLang's Ascend KDA backend through some steps.

Run as `python -m tests.rigs.kda_backend FILE` on the pretend Ascend. FILE gets each step's results.
"""

import sys
from types import SimpleNamespace

import torch
from sglang.srt.plugins import load_plugins
from torch_npu.operations import OPERATIONS

from echodraft.kernels.kda_verify import launch
from tests.rigs import recording

HEADS, KEY_SIZE, VALUE_SIZE, CONV_WIDTH = 2, 16, 160, 4
CHANNELS = HEADS * (2 * KEY_SIZE + VALUE_SIZE)
SLOTS = [0, 2, -1]
STEPS = {
    "verify": {"lengths": [4, 4, 4], "width": 4},
    "bounded verify": {"lengths": [4, 4, 4], "width": 4, "lower_bound": -5.0},
    "ragged verify": {"lengths": [4, 2, 1], "width": 4, "lower_bound": -5.0},
    "wide verify": {"lengths": [17, 17, 17], "width": 17},
    "prefill": {"lengths": [5, 3, 1], "lower_bound": -5.0},
}


def run_step(lengths, width=None, lower_bound=None):
    from sglang.srt.hardware_backend.npu.attention import ascend_kda_backend as ascend
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    torch.manual_seed(0)
    layer = RadixLinearAttention(
        *(0, HEADS, HEADS, HEADS, KEY_SIZE, KEY_SIZE, VALUE_SIZE),
        conv_weights=torch.randn(CHANNELS, CONV_WIDTH),
        bias=torch.randn(CHANNELS).bfloat16(),
        A_log=torch.randn(1, 1, HEADS, 1),
        dt_bias=torch.randn(HEADS * KEY_SIZE) - 3,
        lower_bound=lower_bound,
    )
    state = (HEADS, VALUE_SIZE, KEY_SIZE)
    cache = SimpleNamespace(
        conv=[torch.randn(3, CONV_WIDTH - 2 + (width or 1), CHANNELS).bfloat16()],
        temporal=torch.randn(3, *state),
        intermediate_ssm=torch.zeros(3, width or 1, *state),
    )
    # The constructor needs a whole model runner. These are the fields that a step reads.
    backend = object.__new__(ascend.AscendKDAAttnBackend)
    backend.state_layer_cache = lambda _: cache
    backend.kernel_dispatcher = ascend._AscendKDAExtendKernel()
    backend.verify_intermediate_state_indices = torch.arange(3, dtype=torch.int32)
    backend.forward_metadata = SimpleNamespace(
        query_start_loc=torch.tensor([0, *lengths]).cumsum(0).int(),
        mamba_cache_indices=torch.tensor(SLOTS, dtype=torch.int32),
        has_mamba_track_mask=False,
    )
    batch = SimpleNamespace(
        forward_mode=ForwardMode.TARGET_VERIFY if width else ForwardMode.EXTEND,
        spec_info=SimpleNamespace(draft_token_num=width),
        ragged_verify_layout=None,
        extend_prefix_lens=torch.tensor([0, 8, 0]),
        extend_seq_lens_cpu=lengths,
    )
    tokens = sum(lengths)
    shapes = (tokens, CHANNELS), (1, tokens, HEADS * KEY_SIZE), (1, tokens, HEADS)
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]

    graph = recording.Graph()
    if width:
        with recording.capture(graph):
            out = backend.forward_extend(layer, batch, *inputs)
    else:
        out = backend.forward_extend(layer, batch, *inputs)
    results = {"out": out, "states": cache.temporal, "snapshots": cache.intermediate_ssm}
    return results, graph.names


def main(path):
    OPERATIONS.update({name: recording.as_one_launch(model) for name, model in OPERATIONS.items()})
    load_plugins()
    tiles, results = set(), {}
    launch.kda_verify_kernel.add_pre_run_hook(lambda *_, value_block, **__: tiles.add(value_block))
    for name, step in STEPS.items():
        try:
            results[name] = run_step(**step)
        except ValueError as error:
            results[name] = "\n".join([str(error), *error.__notes__])
    torch.save({**results, "tiles": sorted(tiles)}, path)


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
