"""A trace's hits through a real tier, while one more tenant floods it with new prompts."""

import argparse
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.common.figures import Figure, markdown_table
from ucm._cli.simulation import distinct_blocks, replay, replay_directory
from ucm._cli.trace import Request, read_trace
from ucm._ids import tenant_tag

QUOTA = 0.1
TENANTS = 9  # and the one that floods
FLOOD = 3  # times the trace's own new blocks
_PERCENT = 5  # of the distinct blocks
_DIRECTORY_SAMPLING = 8  # a flood brings thousands of scans
_FLOOD_PROMPT_BLOCKS = 32


def among_tenants(requests: Sequence[Request], count: int) -> list[Request]:
    """Sessions go to the tenants in turn. A request continues the session of the last request that
    it shares a block with, unless many share that block. Tenants share no KV."""
    tags = [tenant_tag(f"tenant {number}") for number in range(count)]
    followers: dict[int, set[int]] = {}
    for request in requests:
        for block, following in itertools.pairwise(request.blocks):
            followers.setdefault(block, set()).add(following)
    owners: dict[int, int] = {}
    numbers: dict[tuple[int, int], int] = {}
    turns, split = itertools.cycle(range(count)), []
    for request in requests:
        own = [block for block in request.blocks if len(followers.get(block, ())) <= count]
        known = [owners[block] for block in own if block in owners]
        owner = known[-1] if known else next(turns)
        owners |= dict.fromkeys(own, owner)
        blocks = [numbers.setdefault((owner, block), len(numbers)) for block in request.blocks]
        split.append(replace(request, blocks=blocks, tenant=tags[owner]))
    return split


def flooded(requests: Sequence[Request]) -> list[Request]:
    """The flood's prompts are all new, so every hit is the others'."""
    distinct, tag = distinct_blocks(requests), tenant_tag("flood")
    fresh, mixed, sent = itertools.count(1 << 40), [], 0
    for done, request in enumerate(requests, 1):
        mixed.append(request)
        while sent < FLOOD * distinct * done / len(requests):
            blocks = [*itertools.islice(fresh, _FLOOD_PROMPT_BLOCKS)]
            mixed.append(Request(blocks, request.milliseconds, tenant=tag))
            sent += len(blocks)
    return mixed


def percent_of_hits(
    requests: Sequence[Request], records: int, quota: float, *, floods: bool, in_directory: bool
) -> float:
    run = replay_directory if in_directory else replay
    point = run(flooded(requests) if floods else requests, records, quota=quota)
    return 100 * point.hits / sum(len(request.blocks) for request in requests)


def _figure(name: str, requests: Sequence[Request], percent: int, in_directory: bool) -> Figure:
    if in_directory:
        requests = [
            replace(each, blocks=[one for one in each.blocks if one % _DIRECTORY_SAMPLING == 1])
            for each in requests
        ]
    records = distinct_blocks(requests) * percent // 100
    calm, flood, calm_without, flood_without = (
        percent_of_hits(requests, records, quota, floods=floods, in_directory=in_directory)
        for quota in (QUOTA, 1)
        for floods in (False, True)
    )
    name = (
        f"Others' hits in a flood, {name}, {'directory' if in_directory else 'Cache'} of {percent}%"
    )
    detail = (
        f"{calm:.2f}% to {flood:.2f}%; with no quota {calm_without:.2f}% to {flood_without:.2f}%"
    )
    return Figure(name, f"{flood - calm:+.2f} points", "", ">= -2", flood - calm >= -2, detail)


def measure(trace: Path) -> list[Figure]:
    """Among tenants that each have the quota, and as one load with no tenant, which has the whole
    tier until the flood takes its quota."""
    requests, name = read_trace(trace), trace.name.partition(".")[0]
    loads = {f"{TENANTS} tenants": among_tenants(requests, TENANTS), "no tenant": requests}
    return [
        _figure(f"{name} with {kind}", load, _PERCENT, in_directory)
        for kind, load in loads.items()
        for in_directory in (False, True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    os.environ.setdefault("UC_LOGGER_LEVEL", "warning")
    print(markdown_table(measure(parser.parse_args().trace)))


if __name__ == "__main__":
    main()
