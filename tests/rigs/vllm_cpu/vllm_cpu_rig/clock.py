"""A clock that prices a step by its rows, as on a GPU, for what is timed with events.

RIG_CLOCK holds the fields of `Prices` as a JSON list. Nothing else takes any time.
"""

from functools import partial
from typing import NamedTuple

import numpy as np


class Prices(NamedTuple):
    """In seconds."""

    step: float  # reading the weights, which hides the work of the first rows
    row: float
    no_graph: float = 0.0  # launching the kernels one by one
    head: float = 0.0  # all the passes of a draft head
    context: float = 0.0  # each token that a row attends to
    sampling: float = 0.0  # each row that the rejection sampler verifies

    def seconds(self, rows, has_full_graph):
        return max(self.step, rows * self.row) + (0 if has_full_graph else self.no_graph)


def install(make_runner, prices):
    """Returns the runner. Its speculator makes events at once, so the clock must come first."""
    from vllm.v1.worker.gpu import async_utils

    from echodraft.plugin import readback

    now = 0.0

    class Event(readback.HostEvent):
        def record(self):
            self._time = now

    readback.make_event = lambda device: Event()
    runner = make_runner()
    timing, seconds = runner.step_timing, 0.0
    record_batch, forward_start = timing.record_batch, timing.forward_start

    def price(batch, has_full_graph):
        nonlocal seconds
        seconds = prices.seconds(batch.num_tokens_after_padding, has_full_graph)
        widths = np.diff(batch.query_start_loc[: batch.num_reqs + 1].numpy())
        seconds += prices.context * (widths @ batch.num_computed_tokens_np)
        record_batch(batch, has_full_graph)
        if prices.sampling:  # the runner makes its sampler only with the model
            runner.rejection_sampler._verify_in_chunks = partial(verify, runner.rejection_sampler)

    def verify(sampler, logits, *args, **kwargs):
        nonlocal now
        now += prices.sampling * len(logits)
        return type(sampler)._verify_in_chunks(sampler, logits, *args, **kwargs)

    def run():
        nonlocal now
        forward_start()
        now += seconds

    def run_head(*args, **kwargs):
        nonlocal now
        now += prices.head
        begin_head(*args, **kwargs)

    if begin_head := getattr(runner.speculator, "on_prefill_begin", None):
        runner.speculator.on_prefill_begin = run_head
    # vLLM calls both before every forward pass.
    timing.record_batch, timing.forward_start = price, run
    events = async_utils.StepTimingEvents
    async_utils.StepTimingEvents = lambda: events(*(Event() for _ in range(4)))
    return runner
