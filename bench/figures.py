"""Figures are ratios within one run, shown with their spread and an A/A control."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    result: str
    control: str = ""
    target: str = ""
    met: bool | None = None
    detail: str = ""


def median_ratio(over: Sequence[float], under: Sequence[float]) -> float:
    """Of samples taken in pairs, so that drift in the machine's speed cancels."""
    return statistics.median(a / b for a, b in zip(over, under, strict=True))


def describe_ratio(over: Sequence[float], under: Sequence[float]) -> str:
    """The median, and the first and third quartiles."""
    ratios = [a / b for a, b in zip(over, under, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    digits = 0 if middle >= 20 else 2
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratio_figure(
    name: str,
    over: Sequence[float],
    under: Sequence[float],
    *,
    control: tuple[Sequence[float], Sequence[float]] | None = None,
    least: float | None = None,
    most: float | None = None,
) -> Figure:
    """The samples are seconds. `control` has two series of the same set-up."""
    ratio = median_ratio(over, under)
    target, met = "", None
    if least is not None:
        target, met = f">= {least:g}", ratio >= least
    if most is not None:
        target, met = f"<= {most:g}", ratio <= most
    times = " / ".join(f"{statistics.median(series) * 1000:.1f}" for series in (over, under))
    return Figure(
        name,
        describe_ratio(over, under),
        control=describe_ratio(*control) if control else "",
        target=target,
        met=met,
        detail=f"{times} ms, n={len(over)}",
    )


def markdown_table(figures: Sequence[Figure]) -> str:
    verdicts = {True: "met", False: "MISSED", None: ""}
    rows = [["Figure", "Median (quartiles)", "A/A control", "Target", "Medians"]]
    rows += [
        [f.name, f.result, f.control, f"{f.target} {verdicts[f.met]}".strip(), f.detail]
        for f in figures
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
