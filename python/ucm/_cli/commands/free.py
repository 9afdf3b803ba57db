from dataclasses import asdict
from typing import Annotated

import typer

from ucm._cli import options
from ucm._cli.terminal import CommandError, Exit, print_json, say
from ucm._cli.units import counted, size_text


def free(
    config: options.Config = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="Even if records are lost that only Cache has.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Free a stopped server's shared memory, and keep the lower tiers."""
    from ucm._cli.pools import free_pool
    from ucm._cli.store_contents import contents_of

    settings = options.load_config(config).store
    with contents_of(settings) as contents:
        tiers, pools = contents.tiers, [pool for pool in contents.pools if len(pool.paths) > 1]
    if failure := next((tier.failure for tier in contents.pools if tier.failure), None):
        raise CommandError(failure, Exit.UNREACHED)
    # Its own last: writing back opens a store, which reclaims other abandoned pools.
    outcomes = [free_pool(settings, pool, tiers, discards=discard) for pool in reversed(pools)]
    others = sorted({*contents.other_pools()} - {each.location for each in outcomes})
    if as_json:
        print_json({"pools": [asdict(each) for each in outcomes], "other_pools": others})
    else:
        for each in outcomes:
            if each.written_back:
                say(f"Wrote {counted(each.written_back, 'record')} to the lower tiers")
            if each.freed_bytes:
                say(f"Freed {size_text(each.freed_bytes)}: {each.location}")
            if each.problem:
                say(f"{'' if each.freed_bytes else 'NOT freed: '}{each.location}: {each.problem}")
        if not outcomes:
            say("This store has no pool in shared memory")
        if others:
            say(f"Left alone, since other settings made them: {', '.join(others)}")
    raise typer.Exit(Exit.PROBLEM if any(each.problem for each in outcomes) else Exit.OK)
