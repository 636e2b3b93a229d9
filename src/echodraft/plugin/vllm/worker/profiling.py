"""Time dummy steps as the server starts."""

from typing import Any

from vllm.distributed import get_dp_group, get_tp_group
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from echodraft.plugin import readback
from echodraft.plugin.ranks import Ranks


def time_dummy_step(runner: GPUModelRunner, rows: int) -> float:
    """The seconds of a forward pass and its logits, which all ranks that run it agree on.

    It has no context: vLLM would give one to each request that a graph has room for.
    """
    began, ended = readback.make_event(runner.device), readback.make_event(runner.device)
    timing: Any = runner.step_timing
    model: Any = runner.model
    forward_start = timing.forward_start

    def begin() -> None:
        runner.input_buffers.is_padding.fill_(False)  # which would reach no expert
        began.record()
        forward_start()

    # Preparing the inputs is left out: in service it overlaps the step before.
    timing.forward_start = begin
    try:
        with runner.eplb.suppress():
            hidden_states, _ = runner._dummy_run(rows, skip_eplb=True, randomize_inputs=True)
    finally:
        timing.forward_start = forward_start
    if runner.lora_config is None:  # whose head needs the mapping of a real batch
        model.compute_logits(hidden_states[: get_max_chunk_logits(runner.vocab_size)])
    ended.record()
    ended.synchronize()
    seconds: float = Ranks(get_tp_group()).of_first(began.elapsed_time(ended) / 1e3)
    return Ranks(get_dp_group()).of_first(seconds) if runner.dp_size > 1 else seconds
