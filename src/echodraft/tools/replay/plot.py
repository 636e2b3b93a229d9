"""Draw a study's speed-ups, or the serving model's throughput and TPOT."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from echodraft.tools.replay.serving.compare import SHARING, Comparison
from echodraft.tools.replay.simulate import describe_load
from echodraft.tools.replay.study import Study

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())
_COLOURS = ("#0b6fb8", "#595959", "#969696", "#c9c9c9")
_MARKERS = "osD^"


def plot_study(study: Study, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    speedups, places = study.speedups(), np.arange(len(study.ours))
    width = 0.8 / len(speedups)
    for index, (name, values) in enumerate(speedups.items()):
        offset = (index + 0.5) * width - 0.4
        bars = axes.bar(places + offset, values, width, label=name, color=_COLOURS[index])
        axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="no speculation", zorder=0)
    axes.set_xticks(places, [describe_load(cost) for cost in study.ours])
    axes.set(xlabel="Load (token cost)", ylabel="Modelled speed-up")
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(speedups) + 1, frameon=False)
    figure.savefig(path)


def plot_serving(loads: Sequence[Comparison], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 4.5), dpi=150, layout="constrained")
    gains, rates, times = panels = figure.subplots(1, 3)
    loads = sorted(loads, key=lambda load: load.clients)
    clients = [load.clients for load in loads]
    lines = [(*line, "-") for line in zip(loads[0].results, _COLOURS, _MARKERS, strict=True)]
    if loads[0].sharing:
        lines.insert(1, (SHARING, _COLOURS[0], _MARKERS[0], ":"))
    for name, colour, marker, dashes in lines:
        results = [load.with_sharing[name] for load in loads]
        style: dict[str, Any] = {
            "color": colour,
            "marker": marker,
            "linestyle": dashes,
            "zorder": 3 if colour == _COLOURS[0] else 2,
        }
        gains.plot(clients, [each.speedup for each in results], label=name, **style)
        rates.plot(clients, [each.totals.throughput for each in results], **style)
        times.plot(clients, [1e3 * each.totals.tpot for each in results], **style)
    style = {"color": "black", "linewidth": 0.8, "linestyle": "--", "marker": "_", "zorder": 1}
    gains.plot(clients, [1] * len(loads), label="no speculation", **style)
    rates.plot(clients, [load.plain.throughput for load in loads], **style)
    times.plot(clients, [1e3 * load.plain.tpot for load in loads], **style)
    labels = "Speed-up", "Decode throughput (tokens/s)", "TPOT (ms)"
    for axes, label in zip(panels, labels, strict=True):
        axes.set(xlabel="Clients", ylabel=label, xscale="log", ylim=(0, None))
        axes.set_xticks(clients, map(str, clients))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    caveat = "A model, not a timing. Each stock method is at its best setting for each load."
    figure.suptitle(f"{title}\n{caveat}", parse_math=False, fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(lines) + 1, frameon=False)
    figure.savefig(path)
