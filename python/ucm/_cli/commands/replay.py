import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ucm._cli import kv_size, options
from ucm._cli.live_replay import Pace, prompt_length, send_trace
from ucm._cli.terminal import CommandError, Exit, print_json, print_table, progress, remark, say
from ucm._cli.trace import Request, read_trace
from ucm._cli.units import counted
from ucm._cli.users_server import UsersServer

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_LATE_SECONDS = 1
_OFFLINE_ONLY = ("capacities", "daily_writes", "bytes_per_token", "plot")
_LIVE_ONLY = ("speed", "concurrency", "max_output", "seed", "api_key")


def _refuse_unused(context: typer.Context, names: Sequence[str], reason: str) -> None:
    for parameter in context.command.params:
        given = context.params.get(parameter.name or "")
        if parameter.name in names and given not in (None, (), [], parameter.default):
            raise CommandError(f"{parameter.opts[0]} {reason}")


def _offline(
    requests: Sequence[Request],
    capacities: Sequence[str],
    block_tokens: int,
    token_bytes: int | None,
    daily_writes: str | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    from ucm._cli import curve

    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        raise CommandError(
            f"--plot is {plot}: give a name that ends in .svg, in a folder that exists"
        )
    rows = curve.measure_curve(
        requests, capacities or curve.DEFAULT_CAPACITIES, block_tokens, token_bytes, daily_writes
    )
    references = sum(len(request.blocks) for request in requests)
    if as_json:
        totals = {"requests": len(requests), "block_references": references}
        print_json({**totals, "capacities": [asdict(row) for row in rows]})
    else:
        say(
            f"{counted(len(requests), 'request')} use {counted(references, 'block')} of "
            f"{block_tokens} tokens, {rows[-1].blocks:,} of them distinct.\n"
        )
        curve.print_curve(rows)
    if plot:
        plot.write_text(curve.as_svg(rows))


def _live(server: UsersServer, requests: Sequence[Request], pace: Pace, as_json: bool) -> Exit:
    limit = server.max_model_len or math.inf
    fitting = [each for each in requests if prompt_length(each, pace.block_tokens) < limit]
    if not fitting:
        raise CommandError(
            f"no prompt is within the server's {limit} tokens: lower --block-tokens, or raise "
            "its --max-model-len"
        )
    with progress("Replaying", len(fitting)) as advance:
        replies = send_trace(server, fitting, pace, advance)
    answered = [each for each in replies if not each.error]
    errors = [each.error for each in replies if each.error]
    seconds = sorted(each.first_token_seconds or 0 for each in answered)
    percentiles = {
        name: seconds[math.ceil(share * len(seconds)) - 1]
        for name, share in _PERCENTILES.items()
        if seconds
    }
    prompt_tokens = sum(each.prompt_tokens for each in answered)
    known = [each.cached_tokens for each in answered if each.cached_tokens is not None]
    too_long, late = len(requests) - len(fitting), max(each.late_seconds for each in replies)
    if as_json:
        counts = {"answered": len(answered), "failed": len(errors), "too_long": too_long}
        tokens = {"prompt_tokens": prompt_tokens, "cached_tokens": sum(known) if known else None}
        times = {"first_token_seconds": percentiles, "most_late_seconds": late}
        print_json({**counts, **tokens, **times, "first_error": errors[0] if errors else None})
    else:
        say(f"{len(answered):,} answered, {len(errors):,} failed, {too_long:,} too long to send.")
        if answered:
            cells = [f"{value * 1000:,.1f}" for value in percentiles.values()]
            print_table(["", *percentiles], [["First token, ms", *cells]])
        if known:
            say(f"{sum(known) / prompt_tokens:.1%} of {prompt_tokens:,} prompt tokens were cached.")
        if errors:
            say(f"The first failure: {errors[0]}", "red")
    if late > _LATE_SECONDS:
        remark(
            f"Requests were sent up to {late:.1f} s late, which their times leave out: lower "
            "--speed, or raise --concurrency.",
            "yellow",
        )
    return Exit.PROBLEM if errors else Exit.OK


def replay(
    context: typer.Context,
    trace: Annotated[Path, typer.Argument(help="In Mooncake's format, maybe gzipped. - is stdin.")],
    capacities: Annotated[
        list[str] | None,
        typer.Option(
            "--capacity", metavar="AMOUNT", help="Such as 5%, 64GiB or 2000blocks. May be repeated."
        ),
    ] = None,
    daily_writes: Annotated[
        str | None,
        typer.Option(metavar="AMOUNT", help="A directory's write budget, such as 25% or 20TB."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A folder or hub id, for sizes; with --url, as served."),
    ] = None,
    bytes_per_token: options.BytesPerToken = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Also draw the curve there.")
    ] = None,
    block_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 20, metavar="N", help="Tokens an id. The trace's, or 512."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the first N requests.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Send the trace to this server.")
    ] = None,
    speed: Annotated[
        float, typer.Option(metavar="X", help="With --url: times as fast as the trace.")
    ] = 1,
    concurrency: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="With --url: most requests at once.")
    ] = 256,
    max_output: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --url: most tokens in an answer.")
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="With --url: another gives prompts that start cold.")
    ] = 0,
    api_key: options.ApiKey = None,
    as_json: options.Json = False,
) -> None:
    """Show a trace's hits by capacity, or time it on a server."""
    if url is None:
        _refuse_unused(context, _LIVE_ONLY, "is for a live server: also give --url")
    else:
        _refuse_unused(context, _OFFLINE_ONLY, "is not for a live server: remove it, or --url")
    if not speed >= 1e-3:
        raise CommandError(f"--speed is {speed}: give 0.001 or more")
    requests = read_trace(trace)[:limit]
    block_tokens = block_tokens or requests[0].block_tokens or 512
    if url is None:
        token_bytes = kv_size.bytes_per_token(model, bytes_per_token)
        _offline(requests, capacities or (), block_tokens, token_bytes, daily_writes, plot, as_json)
    else:
        pace = Pace(block_tokens, speed, concurrency, max_output, seed)
        raise typer.Exit(_live(UsersServer(url, api_key, model), requests, pace, as_json))
