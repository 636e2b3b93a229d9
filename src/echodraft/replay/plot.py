"""Draw a study's speed-ups."""

from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from echodraft.replay.simulate import describe_load
from echodraft.replay.study import Study

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())
_COLOURS = ("#0b6fb8", "#595959", "#969696", "#c9c9c9")


def plot(study: Study, title: str, path: Path) -> None:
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
