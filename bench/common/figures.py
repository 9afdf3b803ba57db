"""Figures are ratios within one run, shown with their spread and an A/A control."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

UCM = "UCM"
UCM_AGAIN = "UCM again"
_CONTROL = ("control over", "control under")

Samples = Mapping[str, Sequence[float]]
Pair = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Figure:
    name: str
    result: str
    control: str = ""
    target: str = ""
    met: bool | None = None
    detail: str = ""
    close: bool = False  # the result is nearer its target than the control can tell
    note: str = ""
    samples: Samples = field(default_factory=dict)  # seconds, a round each


def ratio_quartiles(over: Sequence[float], under: Sequence[float]) -> list[float]:
    """Of samples taken in pairs, so that drift in the machine's speed cancels."""
    ratios = [a / b for a, b in zip(over, under, strict=True)]
    return statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3


def median_ratio(over: Sequence[float], under: Sequence[float]) -> float:
    return ratio_quartiles(over, under)[1]


def describe_ratio(over: Sequence[float], under: Sequence[float]) -> str:
    """The median, and the first and third quartiles."""
    low, middle, high = ratio_quartiles(over, under)
    digits = 0 if middle >= 20 else 2
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def noise(first: Sequence[float], second: Sequence[float]) -> float:
    """The factor, either way, by which two series of one set-up differ within their quartiles."""
    low, _, high = ratio_quartiles(first, second)
    return max(high, 1 / low)


def as_samples(control: Pair | None) -> Samples:
    return dict(zip(_CONTROL, control, strict=True)) if control else {}


def control_in(samples: Samples) -> Pair | None:
    for over, under in (_CONTROL, (UCM_AGAIN, UCM)):
        if over in samples:
            return samples[over], samples[under]
    return None


def lag_control(series: Sequence[float]) -> Pair:
    """A control from one series whose samples are alike: each against the one before."""
    return series[1:], series[:-1]


def ratio_figure(
    name: str,
    over: Sequence[float],
    under: Sequence[float],
    *,
    control: Pair | None = None,
    least: float | None = None,
    most: float | None = None,
) -> Figure:
    """The samples are seconds. `control` has two series of the same set-up."""
    ratio = median_ratio(over, under)

    def is_within_noise_of(value: float | None) -> bool:
        if control is None or not value:
            return False
        return abs(math.log(ratio / value)) <= math.log(noise(*control))

    target, met = "", None
    if least is not None:
        target, met = f">= {least:g}", ratio >= least
    if most is not None:
        target, met = f"<= {most:g}", ratio <= most
    times = " / ".join(f"{statistics.median(series) * 1000:.1f}" for series in (over, under))
    return Figure(
        name,
        describe_ratio(over, under) + (" inconclusive" if is_within_noise_of(1) else ""),
        control=describe_ratio(*control) if control else "",
        target=target,
        met=met,
        detail=f"{times} ms, n={len(over)}",
        close=is_within_noise_of(least) or is_within_noise_of(most),
        samples={"over": over, "under": under, **as_samples(control)},
    )


def peers_in(samples: Samples) -> list[str]:
    return [name for name in samples if name not in (UCM, UCM_AGAIN, *_CONTROL)]


def speed_figure(
    name: str, samples: Samples, *, least: float | None = None, size: int = 0, note: str = ""
) -> Figure:
    """UCM's speed over the fastest peer's. With `size` in bytes, the medians are in GB/s."""
    medians = {each: statistics.median(samples[each]) for each in (UCM, *peers_in(samples))}
    fastest = min(peers_in(samples), key=medians.__getitem__)
    control = control_in(samples)
    figure = ratio_figure(name, samples[fastest], samples[UCM], control=control, least=least)
    values = {each: size / time / 1e9 if size else time * 1000 for each, time in medians.items()}
    listed = ", ".join(f"{each} {value:.{2 * (value < 100)}f}" for each, value in values.items())
    detail = f"{listed} {'GB/s' if size else 'ms'}, n={len(samples[UCM])}"
    return replace(figure, detail=detail, note=note, samples=samples)


def _verdict(figure: Figure) -> str:
    verdict = {True: "met", False: "MISSED", None: ""}[figure.met]
    return f"{figure.target} {verdict}{', within noise' if figure.close else ''}".strip()


def markdown_table(figures: Sequence[Figure]) -> str:
    rows = [["Figure", "Median (quartiles)", "A/A control", "Target", "Medians"]]
    rows += [[f.name, f.result, f.control, _verdict(f), f.detail] for f in figures]
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
