import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli import options
from ucm._cli.terminal import CommandError, clear_screen, print_json, print_table, say
from ucm._cli.units import duration_text, size_text
from ucm._cli.users_server import UsersServer

if TYPE_CHECKING:
    from ucm._cli.server_metrics import Snapshot

_OUTCOMES = {"hit_tokens": "Hit in {}", "missed_tokens": "Missed: {}"}


def _share(figures: "Snapshot", name: str, label: str) -> str:
    tokens = sum(sum(figures.of(each).values()) for each in _OUTCOMES)
    return f"{figures.of(name).get(label, 0) / tokens:.1%}" if tokens else "-"


def _print_tokens(total: "Snapshot", recent: "Snapshot | None") -> None:
    rows = []
    for name, title in _OUTCOMES.items():
        for label, tokens in sorted(total.of(name).items(), key=lambda each: -each[1]):
            row = [title.format(label), f"{tokens:,.0f}", _share(total, name, label)]
            if recent:
                rate = recent.of(name)[label] / recent.seconds
                row += [f"{rate:,.0f}/s", _share(recent, name, label)]
            if tokens or name == "hit_tokens":
                rows.append(row)
    print_table(["Prompt tokens", "Since start", "Share", *(["Now", "Share"] * bool(recent))], rows)


def _print_tiers(total: "Snapshot", recent: "Snapshot | None") -> None:
    rows = []
    for tier in total.of("loaded_bytes"):
        used, budget = (total.of(name).get(tier) for name in ("used_bytes", "budget_bytes"))
        use = (
            "-"
            if used is None
            else size_text(used) + f" of {size_text(budget or 0)}" * bool(budget)
        )
        moved = [
            size_text(total.of(name).get(tier, 0))
            + (f", {size_text(recent.of(name).get(tier, 0) / recent.seconds)}/s" if recent else "")
            for name in ("loaded_bytes", "saved_bytes")
        ]
        state = "OUT OF SERVICE" if total.of("breaker_open").get(tier) else "up"
        rows.append([tier, state, use, *moved])
    print_table(["Tier", "State", "Used", "Loaded", "Saved"], rows, (0, 1))


def _print(server: UsersServer, total: "Snapshot", recent: "Snapshot | None") -> None:
    from ucm._metrics.catalogue import MISS_REASONS

    say(f"{server.model} at {server.url}", "bold")
    for reason, is_so in total.of("cache_impaired").items():
        if is_so:
            say(f"{reason}: {MISS_REASONS.get(reason, 'see the log')}", "red")
    saved = f"Prefill saved: {duration_text(sum(total.of('prefill_saved_seconds').values()))}"
    if recent:
        rate = sum(recent.of("prefill_saved_seconds").values()) / recent.seconds
        saved += f", and now {rate:.2f} s each second"
    say(f"{saved}\n" if total.of("prefill_saved_seconds") else "")  # SGLang has no estimate
    _print_tokens(total, recent)
    say()
    _print_tiers(total, recent)


def top(
    url: Annotated[
        str, typer.Option("--url", metavar="URL", help="The server.")
    ] = "http://127.0.0.1:8000",
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between updates.")
    ] = 2,
    once: Annotated[bool, typer.Option("--once", help="Print the totals, and end.")] = False,
    api_key: options.ApiKey = None,
    as_json: options.Json = False,
) -> None:
    """Watch a server's hits, misses, tiers and savings."""
    from ucm._cli.server_metrics import take_snapshot

    if not 0.1 <= interval <= 3600:
        raise CommandError(f"--interval is {interval}: give from 0.1 to 3600 seconds")
    server = UsersServer(url, api_key, None)
    latest = take_snapshot(server)
    if as_json:
        print_json(latest.values)
        return
    is_live = sys.stdout.isatty() and not once
    if is_live:
        clear_screen()
    _print(server, latest, None)
    while is_live:
        time.sleep(interval)
        try:
            earlier, latest = latest, take_snapshot(server)
        except CommandError as error:  # it may be restarting
            clear_screen()
            say(str(error), "red")
        else:
            clear_screen()
            _print(server, latest, latest.since(earlier))
