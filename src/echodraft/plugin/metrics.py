"""The drafting metrics that both engines publish, under their own prefix and labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from echodraft.policy.gauges import Gauges


class Counts(NamedTuple):
    """A step is one request's share of a decode pass. Padding is no draft token."""

    steps: int = 0
    steps_without_draft: int = 0
    draft_tokens_verified: int = 0
    draft_tokens_accepted: int = 0
    rows: int = 0
    # In joint drafting: the draft head's share of the tokens, and the steps that cut it short.
    head_tokens_verified: int = 0
    head_tokens_accepted: int = 0
    steps_with_head_skipped: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))


_HELP = (
    "Decode steps of single requests.",
    "Decode steps of single requests that verified no draft token.",
    "Draft tokens that the model verified, padding aside.",
    "Draft tokens that the model accepted.",
    "Rows that the model computed for decoding requests, padding included.",
    "Verified draft tokens that came from the draft head. The others are echodraft's.",
    "Accepted draft tokens that came from the draft head. The others are echodraft's.",
    "Decode steps of single requests for which a sure copy saved the head's extra passes.",
)
_GAUGE_HELP = (
    "What one more verified token adds to a step, in plain steps.",
    "Estimated decode throughput over plain decoding's, with drafting and padding charged.",
)


class Series:
    """The Prometheus metrics, made with the engine's own classes, which Ray replaces."""

    def __init__(
        self, engine: str, labels: list[str], counter: Callable[..., Any], gauge: Callable[..., Any]
    ) -> None:
        self._counters = [
            counter(name=f"{engine}:echodraft_{name}_total", documentation=text, labelnames=labels)
            for name, text in zip(Counts._fields, _HELP, strict=True)
        ]
        self._gauges = [
            gauge(
                name=f"{engine}:echodraft_{name}",
                documentation=text,
                labelnames=labels,
                multiprocess_mode="mostrecent",
            )
            for name, text in zip(Gauges._fields, _GAUGE_HELP, strict=True)
        ]

    def add(self, labels: list[Any], counts: Counts, gauges: Gauges) -> None:
        for counter, count in zip(self._counters, counts, strict=True):
            counter.labels(*labels).inc(count)
        for gauge, value in zip(self._gauges, gauges, strict=True):
            if value is not None:
                gauge.labels(*labels).set(value)


def describe_counts(counts: Counts, gauges: Gauges) -> str:
    """The periodic log line."""
    steps, draftless, verified, accepted, rows, head_verified, head_accepted, _ = counts
    head = f" ({head_accepted} from the head)" if head_verified else ""
    cost = "" if gauges.token_cost is None else f", token cost {gauges.token_cost:.3f}"
    speedup = "" if gauges.speedup is None else f", estimated speed-up {gauges.speedup:.2f}x"
    return (
        f"echodraft: {steps} steps, {draftless} with no draft, {verified} draft tokens verified, "
        f"{accepted} accepted{head}, {1 + accepted / max(steps, 1):.2f} tokens a step, "
        f"{rows} rows computed{cost}{speedup}"
    )
