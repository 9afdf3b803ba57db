"""Hit ratio against capacity: the capacities that were asked for, the table and the plots."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ucm._cli import simulation
from ucm._cli.terminal import CommandError, print_table, progress, say
from ucm._cli.trace import Request
from ucm._cli.units import NUMBER, parse_size, size_text

DEFAULT_CAPACITIES = ("1%", "2%", "5%", "10%", "25%", "50%")
_BAR_COLUMNS = 24


@dataclass(frozen=True)
class Row:
    blocks: int
    tokens: int
    bytes: int | None
    hit_ratio: float
    lru_hit_ratio: float
    sampling: int
    holds_all: bool
    written_blocks: int | None = None  # with a write budget

    @property
    def label(self) -> str:
        return f"{self.blocks:,}" if self.bytes is None else size_text(self.bytes)


def _blocks(option: str, amount: str, distinct: float, block_bytes: int | None) -> int:
    text = amount.strip()
    if share := re.fullmatch(rf"{NUMBER}\s*%", text):
        blocks = math.ceil(distinct * float(share[1]) / 100)
    elif count := re.fullmatch(r"(\d{1,18})\s*blocks?", text):
        blocks = int(count[1])
    elif not re.fullmatch(rf"{NUMBER}\s*[a-zA-Z]*[bB]", text):
        raise CommandError(f"{option} is {text!r:.60}: give one such as 5%, 64GiB or 2000blocks")
    elif block_bytes is None:
        raise CommandError(f"{option} {text} is in bytes: also give --model or --bytes-per-token")
    else:
        blocks = parse_size(option, text) // block_bytes
    if blocks < 1:
        raise CommandError(f"{option} {text} holds no block: give more")
    return blocks


def _daily_writes(amount: str, requests: Sequence[Request], block_bytes: int | None) -> int:
    """In blocks. A share is of the rate at which the trace brings new ones."""
    days = simulation.duration_days(requests)
    if not days:
        raise CommandError("--daily-writes needs times: give each request its own timestamp")
    new_blocks = simulation.distinct_blocks(requests) / days
    blocks = _blocks("--daily-writes", amount, new_blocks, block_bytes)
    if not simulation.MIN_DAILY_WRITES <= blocks <= 10**12:
        raise CommandError(
            f"--daily-writes is {blocks:,} blocks: give from {simulation.MIN_DAILY_WRITES} to 10^12"
        )
    return blocks


def measure_curve(
    requests: Sequence[Request],
    capacities: Sequence[str],
    block_tokens: int,
    token_bytes: int | None,
    daily_writes: str | None = None,
) -> list[Row]:
    """The last row is for a capacity that holds the whole trace."""
    distinct = simulation.distinct_blocks(requests)
    block_bytes = token_bytes and token_bytes * block_tokens
    wanted = sorted({_blocks("--capacity", each, distinct, block_bytes) for each in capacities})
    wanted, cap = [each for each in wanted if each < distinct], simulation.max_records()
    writes = 0 if daily_writes is None else _daily_writes(daily_writes, requests, block_bytes)
    with progress("Replaying", (len(wanted) + bool(writes)) * len(requests)) as advance:
        if writes:
            *points, whole = (
                simulation.estimate_directory(requests, each, writes, advance)
                for each in (*wanted, distinct)
            )
        else:
            points = [simulation.estimate(requests, each, cap, advance) for each in wanted]
            ceiling = simulation.max_hits(requests)
            whole = simulation.Point(distinct, ceiling, ceiling)
    by_capacity = {each.capacity: each for each in points if each.capacity < distinct}
    by_capacity[distinct] = whole
    references = sum(len(request.blocks) for request in requests)
    return [
        Row(
            blocks=blocks,
            tokens=blocks * block_tokens,
            bytes=block_bytes and blocks * block_bytes,
            hit_ratio=point.hits / references,
            lru_hit_ratio=point.lru_hits / references,
            sampling=point.sampling,
            holds_all=blocks == distinct,
            written_blocks=point.writes,
        )
        for blocks, point in sorted(by_capacity.items())
    ]


def print_curve(rows: Sequence[Row]) -> None:
    best, has_sizes = rows[-1], rows[-1].bytes is not None
    has_writes = best.written_blocks is not None
    most = max(row.hit_ratio for row in rows) or 1
    cells = [
        [
            "all" if row.holds_all else f"{row.blocks / best.blocks:.1%}",
            f"{row.blocks:,}",
            *[row.label] * has_sizes,
            *(f"{'~' * (row.sampling > 1)}{at:.2%}" for at in (row.hit_ratio, row.lru_hit_ratio)),
            *[f"{row.written_blocks or 0:,}"] * has_writes,
            "#" * round(_BAR_COLUMNS * row.hit_ratio / most),
        ]
        for row in rows
    ]
    headers = [
        "Capacity",
        "Blocks",
        *["Size"] * has_sizes,
        "UCM hits",
        "LRU hits",
        *["Written"] * has_writes,
        "UCM, of the most",
    ]
    print_table(headers, cells, [len(headers) - 1])
    if has_writes:
        say("LRU has no write budget.")
    if any(row.sampling > 1 for row in rows):
        say("~ is estimated from a sample of the blocks.")


def as_svg(rows: Sequence[Row]) -> str:
    left, right, top, bottom = 60, 600, 40, 310
    low, high = math.log(rows[0].blocks), math.log(rows[-1].blocks)
    step = max(math.ceil(rows[-1].lru_hit_ratio * 20), 1) / 100  # a whole percent, five to the top

    def x(row: Row) -> float:
        return left + (right - left) * (
            (math.log(row.blocks) - low) / (high - low) if high > low else 0.5
        )

    def y(ratio: float) -> float:
        return bottom - (bottom - top) * ratio / (5 * step)

    def text(at_x: float, at_y: float, words: str, anchor: str, colour: str = "#222") -> str:
        place = f'x="{at_x:.0f}" y="{at_y:.0f}" text-anchor="{anchor}"'
        return f'<text {place} fill="{colour}">{words}</text>'

    parts = ['<rect width="640" height="370" fill="white"/>', text(left, 22, "Hit ratio", "start")]
    for ratio in (step * line for line in range(6)):
        parts.append(f'<path d="M{left} {y(ratio):.1f}H{right}" stroke="#ddd"/>')
        parts.append(text(left - 8, y(ratio) + 4, f"{ratio:.0%}", "end"))
    free_from = math.inf
    for row in reversed(rows):
        if x(row) < free_from:
            parts.append(text(x(row), bottom + 20, row.label, "middle"))
            free_from = x(row) - 60
    unit = " in blocks" if rows[0].bytes is None else ""
    parts.append(text((left + right) / 2, bottom + 46, f"Capacity{unit}, log scale", "middle"))
    for name, colour, place, ratios in (
        ("LRU", "#777", right, [row.lru_hit_ratio for row in rows]),
        ("UCM", "#0b62c4", right - 50, [row.hit_ratio for row in rows]),
    ):
        points = [(x(row), y(ratio)) for row, ratio in zip(rows, ratios, strict=True)]
        line = " ".join(f"{at_x:.1f},{at_y:.1f}" for at_x, at_y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3" fill="{colour}"/>' for a, b in points]
        parts.append(text(place, 22, name, "end", colour))
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 370"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])
