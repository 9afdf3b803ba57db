"""Draws the saved results: `python -m bench.plots FOLDER`, in an environment with matplotlib."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure as Canvas

from bench.common import results
from bench.common.figures import (
    UCM,
    Figure,
    Pair,
    Samples,
    control_in,
    noise,
    peers_in,
    ratio_quartiles,
)

# The first figures of these sections, and how many.
_HEADLINE = {"first-token": 4, "load": 2, "save": 2, "direct": 2, "lookup": 4, "hash": 2}
_STYLES = {
    "vLLM": ("#0072b2", "o"),
    "LMCache": ("#d55e00", "s"),
    "upstream": ("#009e73", "D"),
    "fio": ("#cc79a7", "^"),
}
_OTHER_STYLE = ("#333333", "o")
_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


def _pairs(samples: Samples) -> dict[str, Pair]:
    if UCM in samples:
        return {peer: (samples[peer], samples[UCM]) for peer in peers_in(samples)}
    return {"the row's ratio": (samples["over"], samples["under"])}


def _draw_row(axes: Any, row: int, figure: Figure) -> None:
    pairs, control = _pairs(figure.samples), control_in(figure.samples)
    if control:
        factor = noise(*control)
        band = (factor - 1 / factor, 0.8, 1 / factor)
        axes.barh(row, *band, color="#dddddd", label="A/A control")
    for place, (name, pair) in enumerate(pairs.items()):
        low, middle, high = ratio_quartiles(*pair)
        color, marker = _STYLES.get(name, _OTHER_STYLE)
        height = row + 0.18 * (place - (len(pairs) - 1) / 2)
        axes.plot([low, high], [height, height], color=color, linewidth=1)
        axes.plot(middle, height, marker, color=color, markersize=4.5, label=name)


def _draw(figures: Sequence[Figure], file: Path) -> None:
    figures = [figure for figure in figures if figure.samples]
    if not figures:
        return
    canvas = Canvas(figsize=(8, 1.1 + 0.3 * len(figures)), layout="constrained")
    axes = canvas.subplots()
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    for row, figure in enumerate(figures):
        _draw_row(axes, row, figure)
    axes.axvline(1, color="#555555", linewidth=0.8, zorder=1)
    low, high = axes.get_xlim()
    low, high = min(low, 0.48), max(high, 2.1)
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_yticks(range(len(figures)), [figure.name.strip() for figure in figures])
    axes.set(xlim=(low, high), ylim=(len(figures) - 0.5, -0.5), axisbelow=True)
    axes.minorticks_off()
    axes.grid(axis="x", color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)
    against_peers = all(UCM in figure.samples for figure in figures)
    measure = "UCM's speed over each peer's" if against_peers else "Ratio"
    axes.set_xlabel(f"{measure}: median and quartiles")
    legend = {
        label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    canvas.legend(legend.values(), legend, loc="outside upper right", ncols=6, frameon=False)
    canvas.savefig(file, metadata={"Date": None})


def _draw_quality(figures: Sequence[Figure], file: Path) -> None:
    figures = [figure for figure in figures if figure.samples]
    canvas = Canvas(figsize=(8, 0.7 + 0.25 * len(figures)), layout="constrained")
    names = [figure.name for figure in figures]
    colors = ["#0072b2" if name.startswith("Sketch,") else "#999999" for name in names]
    measures = {
        "copy KL": ("KL from dense while copying (less is better)", "{:.3f}"),
        "passkeys": ("Passkeys found, of those that dense finds", "{:.0%}"),
    }
    panels = canvas.subplots(1, len(measures), sharey=True)
    for axes, (key, (label, form)) in zip(panels, measures.items(), strict=True):
        bars = axes.barh(names, [figure.samples[key][0] for figure in figures], color=colors)
        axes.bar_label(bars, fmt=form, padding=2)
        axes.set(xlabel=label, xticks=[], ylim=(len(names) - 0.5, -0.5), xmargin=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(file, metadata={"Date": None})


def main(folder: Path) -> None:
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ucm"})
    saved = results.load(folder)
    for section, figures in saved.items():
        draw = _draw_quality if section == "sparse-quality" else _draw
        draw(figures, folder / f"{section}.svg")
    headline = [each for name, count in _HEADLINE.items() for each in saved.get(name, [])[:count]]
    _draw([figure for figure in headline if UCM in figure.samples], folder / "headline.svg")
    print(f"\nThe samples and plots are in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
