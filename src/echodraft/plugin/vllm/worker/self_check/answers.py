"""The drafter's warm-up on vLLM."""

from collections.abc import Collection, Sequence
from functools import partial

from typing_extensions import override
from vllm.distributed import get_tp_group
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from echodraft.drafting.recycling import warm_up
from echodraft.plugin import answers
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.self_check.driver import Decode, Prefill, Sampling
from echodraft.plugin.self_check.swaps import swapped
from echodraft.plugin.vllm.config.sizing import widest_within
from echodraft.plugin.vllm.worker.runner import EchodraftRunner
from echodraft.plugin.vllm.worker.self_check.driver import WorkerDriver
from echodraft.plugin.vllm.worker.speculator import DraftOrders
from echodraft.plugin.vllm.worker.step import WorkerStep, cut
from echodraft.plugin.vllm.worker.trimming.untrimmed import Untrimmed


class AnsweringTrimmer(Untrimmed):
    """Every step drafts, verifies `length` tokens of each request, and recycles."""

    def __init__(self, runner: EchodraftRunner, length: int, trees: bool) -> None:
        super().__init__(runner, "the drafter warms up")
        self._length, self._trees = length, trees

    @override
    def trim(self, scheduled: SchedulerOutput, planned_width: int | None) -> WorkerStep:
        lengths = dict.fromkeys(scheduled.scheduled_spec_decode_tokens, self._length)
        return WorkerStep(cut(scheduled, lengths), lengths, trees=self._trees and bool(lengths))

    @override
    def orders(self, batch: InputBatch, reserved: int) -> DraftOrders:
        steps = min(self._settings.head_steps, self._length)
        trees = self._length if self._trees else 0
        return DraftOrders(self._length, 0.0, steps, recycles=True, tree_limit=trees)


class _Engine:
    def __init__(self, driver: WorkerDriver, width: int) -> None:
        self._driver, self._width = driver, width
        self._positions: dict[int, int] = {}  # of each running request's last token

    def prefill(self, prompts: Sequence[list[int]]) -> answers.Committed:
        self._positions = {request: len(prompt) for request, prompt in enumerate(prompts)}
        joining = [Prefill(*each, 0, Sampling.SAMPLED) for each in enumerate(prompts)]
        return self._driver.free_step([], joining)

    def decode(self, ended: Collection[int]) -> answers.Committed:
        running, rows = (each for each in self._positions.items() if each[0] not in ended), [0]
        decodes = [Decode(*each, rows * self._width, [], []) for each in running]
        committed = self._driver.free_step(decodes, [])
        self._positions = {d.request: d.position + len(committed[d.request]) for d in decodes}
        return committed

    def finish(self) -> None:
        self._driver.finish()


def fill_base(driver: WorkerDriver | None, runner: EchodraftRunner, obstacle: str | None) -> str:
    """Returns a line for the log. There is a `driver` unless there is an `obstacle`."""
    tokenizer = partial(cached_tokenizer_from_config, runner.model_config)
    return answers.fill_base(obstacle, tokenizer, partial(_answer, driver, runner))


def _answer(driver: WorkerDriver | None, runner: EchodraftRunner, prompts: list[list[int]]) -> int:
    assert driver is not None
    assert runner.speculator is not None
    serving, longest = runner.trimmer, 1 + warm_up.DRAFT_TOKENS
    trees, width = serving.tree_server is not None, runner.decode_query_len
    if serving.widths:
        width = longest if trees else widest_within(serving.widths[1:], longest)
    given = runner.model_config.try_get_generation_config().get("eos_token_id") or []
    end_tokens = [given] if isinstance(given, int) else given
    limits = driver.limits
    if serving.tree_server is not None:
        limits = limits._replace(draft_rows=limits.tree_rows or 0)
    room = answers.Room(limits, width, 2 * runner.decode_query_len)
    driver.set_parameters(Sampling.SAMPLED, {"temperature": warm_up.TEMPERATURE})
    with (
        driver.in_control(),
        swapped(runner, trimmer=AnsweringTrimmer(runner, width - 1, trees)),
        runner.speculator.drafter.backend.warming_up(),
    ):
        engine = _Engine(driver, width)
        return answers.answer(engine, prompts, room, end_tokens, Ranks(get_tp_group()))
