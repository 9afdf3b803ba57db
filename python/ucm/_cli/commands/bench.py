import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli import kv_size, options
from ucm._cli.terminal import CommandError, Exit, print_json, print_table, progress, say
from ucm._cli.units import parse_size, size_text
from ucm._errors import StoreError

if TYPE_CHECKING:
    from ucm._cli.probe import Trial

_DEFAULT_BYTES_PER_TOKEN = 128 << 10  # Llama 3.1 8B's
_RECORD_BYTES = range(64 << 10, 256 << 20)


@dataclass
class Result:
    tier: str
    location: str
    save_gb_per_second: float | None = None
    load_gb_per_second: float | None = None
    load_tokens_per_second: float | None = None
    speed_up: float | None = None
    beats_recomputing: bool | None = None
    error: str | None = None

    def take(self, trials: Sequence["Trial"], token_bytes: int, prefill: float) -> None:
        load = statistics.median(each.bytes / each.load_seconds for each in trials)
        save = statistics.median(each.bytes / each.save_seconds for each in trials)
        self.save_gb_per_second, self.load_gb_per_second = save / 1e9, load / 1e9
        self.load_tokens_per_second = load / token_bytes
        self.speed_up = load / token_bytes / prefill
        self.beats_recomputing = self.speed_up > 1


def _print(results: Sequence[Result], token_bytes: int, prefill: float) -> None:
    rows = [
        (
            each.tier,
            f"{each.save_gb_per_second:.2f}",
            f"{each.load_gb_per_second:.2f}",
            f"{each.load_tokens_per_second:,.0f}",
            f"{'yes' if each.beats_recomputing else 'no'}, {each.speed_up:.2f}x its speed",
            each.location,
        )
        for each in results
        if not each.error
    ]
    if rows:
        headers = ("Tier", "Save GB/s", "Load GB/s", "Tokens/s", "Beats recomputing", "Place")
        print_table(headers, rows, (0, 4, 5))
        say(
            f"\nFor {size_text(token_bytes)} of KV a token and a prefill of {prefill:,.0f} tokens "
            "a second: give yours with --model and --prefill.\n"
            "Loads end in host memory, so a GPU's link may limit them further."
        )
    for each in results:
        if each.error:
            say(f"{each.tier} could not be measured: {each.error}", "red")


def _check_memory(size: int) -> None:
    from ucm._native import available_memory

    if 4 * size > (memory := available_memory()):
        raise CommandError(
            f"--size needs three times as much memory, and {size_text(memory)} is free: give "
            f"{memory >> 22}MiB or less"
        )


def bench(
    config: options.Config = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A folder or hub id, for its KV's size. Else 128KiB a token."
        ),
    ] = None,
    bytes_per_token: options.BytesPerToken = None,
    prefill: Annotated[
        int, typer.Option(min=1, metavar="N", help="Prompt tokens that vLLM computes a second.")
    ] = 10_000,
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Moved in each round.")] = (
        "512MiB"
    ),
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="The median is shown.")] = 3,
    as_json: options.Json = False,
) -> None:
    """Measure each tier, and say whether it beats recomputing."""
    from ucm._cli.probe import run_trials
    from ucm._inspection.scan import tiers_of

    moved = parse_size("--size", size)
    if moved < _RECORD_BYTES.start:
        raise CommandError(f"--size is {size!r:.60}: give 64KiB or more")
    _check_memory(moved)
    token_bytes = kv_size.bytes_per_token(model, bytes_per_token) or _DEFAULT_BYTES_PER_TOKEN
    settings = options.load_config(config)
    record_bytes = token_bytes * settings.options.chunk_tokens
    record_bytes = min(max(record_bytes, _RECORD_BYTES.start), _RECORD_BYTES.stop)

    results = []
    for tier in tiers_of(settings.store):
        result = Result(tier.name, tier.location)
        try:
            with progress(f"Measuring {tier.name}", rounds) as advance:
                trials = run_trials(settings.store, tier, moved, record_bytes, rounds, advance)
            result.take(trials, token_bytes, prefill)
        except (StoreError, OSError) as error:
            result.error = f"{error}. Try a smaller --size, or `ucm doctor`"
        results.append(result)
    if as_json:
        assumed = {"bytes_per_token": token_bytes, "prefill_tokens_per_second": prefill}
        print_json({**assumed, "tiers": [asdict(each) for each in results]})
    else:
        _print(results, token_bytes, prefill)
    raise typer.Exit(Exit.UNREACHED if any(each.error for each in results) else Exit.OK)
