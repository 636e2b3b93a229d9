"""The README's plot, from the serving model's results."""

import io

import matplotlib.style
from matplotlib.figure import Figure

from benchmarks.tables.serving import CLIENTS, DEFAULTS, ENGINES, SHARING, STOCK

# The background is transparent. Each colour has a contrast of 3.5 or more on white and near-black.
INK, OURS, PEERS = "#737c87", "#2b7de9", ("#c96a10", "#b05fc9", "#1f9460")
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "legend.fontsize": 10,
    "svg.hashsalt": "echodraft",  # the same ids each time
}
TITLE = "Decode throughput over plain decoding: a model, not a measurement"
NOTE = (
    "8B parameters on an H100, prefill left out. "
    "Each stock method has its best draft length, and shares all text."
)


def speedup_against_load(results):
    """An SVG's text, with a panel for each engine."""
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(9.6, 4.3))
        margins = {"left": 0.065, "right": 0.985, "bottom": 0.19, "top": 0.84, "wspace": 0.13}
        panels = figure.subplots(1, len(ENGINES), sharey=True, gridspec_kw=margins)
        for axes, engine in zip(panels, ENGINES, strict=True):
            _draw(axes, results, engine)
        figure.suptitle(TITLE, fontweight="bold")
        figure.text(0.5, 0.02, NOTE, ha="center", fontsize=10)
        svg = io.StringIO()
        metadata = {"Title": TITLE, "Creator": None, "Date": None}
        figure.savefig(svg, format="svg", transparent=True, metadata=metadata)
    return svg.getvalue()


def _draw(axes, results, engine):
    clients = [int(count) for count in CLIENTS]

    def line(cells, label, **style):
        axes.plot(clients, [cells[count]["speedup"] for count in CLIENTS], label=label, **style)

    ours = results["mixed"][DEFAULTS[engine]]
    line(ours, "echodraft", color=OURS, marker="o", linewidth=2.5, zorder=3)
    line(results["mixed"][SHARING[engine]], "echodraft, sharing", color=OURS, linestyle=":")
    peers = reversed(STOCK[engine].items())
    for (name, label), colour, marker in zip(peers, PEERS, "sD^", strict=False):
        short = label.replace("`", "").removesuffix(" verification")
        line(results["stock"][name], short, color=colour, marker=marker, markersize=4.5)
    axes.axhline(1, color=INK, linewidth=1, linestyle="--")
    axes.text(clients[0], 0.98, "plain decoding", va="top", fontsize=10)
    axes.set(title=ENGINES[engine], xlabel="Concurrent clients", xscale="log")
    axes.set_xticks(clients, CLIENTS)
    axes.minorticks_off()
    axes.margins(y=0.08)
    axes.yaxis.set_major_formatter("{x:.1f}x")
    axes.tick_params(labelleft=True)
    axes.grid(axis="y", alpha=0.2)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 0.1), frameon=False, labelspacing=0.2)
