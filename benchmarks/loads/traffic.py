"""The requests that a simulated server gets, and its speed-up over plain decoding on them."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.loads.server import Batch

STEPS, SETTLING_STEPS = 3000, 300


class Scripted(NamedTuple):
    """Each step's batch is given, whatever the steps before it accepted.

    A token counts for what plain decoding would spend on it in that batch: an even share of the
    weights' time, and a share of attention's by its context. Prefills count for what they add.

    Attributes:
        contexts: Of each request, from the step's number.
        prefill_rows: From the step's number and a number between 0 and 1 that is drawn for it.
    """

    contexts: Callable
    prefill_rows: Callable = lambda number, chance: 0

    def speedup(self, simulated, steps=STEPS):
        worth = spent = 0.0
        for number in range(steps):
            contexts = np.asarray(self.contexts(number))
            decodes = Batch(np.arange(len(contexts)), contexts)
            batch = decodes._replace(
                prefill_rows=self.prefill_rows(number, simulated.random.random())
            )
            taken, chances = simulated.step(batch)
            if number >= SETTLING_STEPS:
                attending = simulated.machine.attention(contexts, np.ones(len(contexts)))
                shares = (simulated.plainly(decodes) - attending) / len(contexts)
                shares += attending / contexts.sum() * contexts
                worth += simulated.plainly(batch) + shares @ chances.sum(axis=1)
                spent += taken
        return worth / spent


class Clients(NamedTuple):
    """Each sends a request when its last has ended. Prompts are prefilled in turn, a chunk a step.

    The speed-up is that of the whole run, from the server's first step.

    Attributes:
        prompts: The tokens of the requests' prompts, which are used in turn.
        output: The mean tokens of an answer.
        decodes_only: If it is not 0, one step in so many has no prefill.
    """

    prompts: tuple[int, ...]
    chunk: int
    requests: int
    clients: int = 48
    output: int = 500
    decodes_only: int = 0

    def speedup(self, simulated):
        def speculate(batch):
            taken, chances = simulated.step(batch)
            return taken, (chances > simulated.random.random((len(chances), 1))).sum(axis=1)

        def decode_plainly(batch):
            return simulated.plainly(batch), 0

        plain = self._serve(decode_plainly, decode_plainly, lambda index: None)
        return plain / self._serve(speculate, decode_plainly, simulated.join)

    def _serve(self, step, prefill_alone, join):
        outputs = np.random.default_rng(0).uniform(0.5, 1.5, self.requests) * self.output
        left, contexts = np.zeros((2, self.clients), np.int64)
        waiting, started, cached, steps, spent = deque(range(self.clients)), 0, 0, 0, 0.0
        while waiting or left.any():
            running, prompt = np.flatnonzero(left), self.prompts[started % len(self.prompts)]
            rests = self.decodes_only and steps % self.decodes_only == 0 and len(running)
            rows = min(self.chunk, prompt - cached) if waiting and not rests else 0
            batch = Batch(running, contexts[running], rows, rows * (cached + rows / 2))
            taken, accepted = (step if len(running) else prefill_alone)(batch)
            steps, spent, cached = steps + 1, spent + taken, cached + rows
            contexts[running] += 1 + accepted
            left[running] = np.maximum(left[running] - 1 - accepted, 0)
            ended = running[left[running] == 0]
            waiting.extend(ended[: self.requests - started - len(waiting)].tolist())
            if rows and cached == prompt:
                index = waiting.popleft()
                left[index], contexts[index] = outputs[started], prompt
                started, cached = started + 1, 0
                join(index)
        return spent
