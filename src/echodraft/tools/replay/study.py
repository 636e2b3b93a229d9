"""One pass over a log that compares drafters at each load, and recommends a draft length.

Each request has its own draft length here, and the stock methods always fill theirs, so a study
compares drafters and not servers. The concurrency changes only what requests learn from each other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.drafter import Drafter
from echodraft.drafting.preload import Preload
from echodraft.drafting.scopes import is_tenants_salt
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.simulate import Simulation, Tally
from echodraft.tools.replay.stock.sglang import SglangNgram
from echodraft.tools.replay.stock.vllm import VllmNgram, VllmSuffix

STOCK = {"SGLang NGRAM": SglangNgram, "vLLM ngram": VllmNgram, "vLLM suffix": VllmSuffix}

# Under more load the drafts get shorter by themselves, so the lightest load sets the length.
_LIGHT_LOAD = 0.02
_LENGTHS = (4, 8, 15)  # 15 is the most that Ascend takes
# A longer draft takes graph memory and scheduler budget, so it must gain more than this.
_MIN_GAIN = 1.02


@dataclass
class Traffic:
    """The requests that echodraft and the stock methods treat differently."""

    salted: int = 0
    salts: set[int] = field(default_factory=set)  # their hashes
    predicted: int = 0

    def count(self, turn: Turn) -> None:
        self.predicted += bool(turn.prediction)
        if is_tenants_salt(turn.scope):
            self.salted += 1
            self.salts.add(hash(turn.scope))


@dataclass
class Study:
    config: ServerConfig
    ours: dict[float, Tally]  # by token cost
    stock: dict[str, Tally]  # by method: its drafts are the same at any cost
    by_length: dict[int, float]  # the speed-up for each draft length, at `length_cost`
    length_cost: float
    sharing: Tally  # ours with ECHODRAFT_SHARE=1, at `length_cost`
    traffic: Traffic

    @property
    def recommended_length(self) -> int:
        enough = max(self.by_length.values()) / _MIN_GAIN
        return min(length for length, speedup in self.by_length.items() if speedup >= enough)

    def speedups(self) -> dict[str, list[float]]:
        """For each drafter, ours first, the speed-up at each token cost."""
        ours = [tally.speedup(cost) for cost, tally in self.ours.items()]
        stock = {name: [*map(tally.speedup, self.ours)] for name, tally in self.stock.items()}
        return {"echodraft": ours, **stock}


def run_study(
    turns: Iterable[Turn],
    config: ServerConfig,
    token_costs: Sequence[float],
    concurrency: int,
    preload: Preload | None,
) -> Study:
    length_cost = min(token_costs, key=lambda cost: abs(cost - _LIGHT_LOAD))
    by_cost = {cost: replace(config, token_cost=cost) for cost in token_costs}
    by_length = {
        length: replace(by_cost[length_cost], max_draft_tokens=length)
        for length in sorted({*_LENGTHS, config.max_draft_tokens})
    }
    sharing = replace(by_cost[length_cost], share=True)
    # A sample's first turn comes once the log is read, and the reading has given its memory back.
    turns = iter(turns)
    first = [*islice(turns, 1)]
    ours = {
        each: Simulation(Drafter(each, _preload=preload), concurrency, each.share, is_ours=True)
        for each in {*by_cost.values(), *by_length.values(), sharing}
    }
    stock = {
        name: Simulation(model(config.max_draft_tokens), concurrency)
        for name, model in STOCK.items()
    }
    traffic = Traffic()
    for turn in chain(first, turns):
        traffic.count(turn)
        for simulation in (*ours.values(), *stock.values()):
            simulation.submit(turn)
    tallies = {each: simulation.drain() for each, simulation in ours.items()}
    if not tallies[by_cost[length_cost]].steps:
        raise ValueError("every answer is one token long, which leaves nothing to draft")
    return Study(
        config,
        {cost: tallies[each] for cost, each in by_cost.items()},
        {name: simulation.drain() for name, simulation in stock.items()},
        {length: tallies[each].speedup(length_cost) for length, each in by_length.items()},
        length_cost,
        tallies[sharing],
        traffic,
    )
