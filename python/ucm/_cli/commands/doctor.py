from dataclasses import asdict

import typer

from ucm._cli import options
from ucm._cli.terminal import Exit, print_json, progress, say

_STYLES = {"ok": "", "warning": "yellow", "problem": "red"}


def doctor(config: options.Config = None, as_json: options.Json = False) -> None:
    """Check the engine, this machine and each tier, and name each fix."""
    from ucm._cli.checks import Status, run_checks

    with progress("Checking", None):
        checks = [*run_checks(config)]
    if as_json:
        print_json({"checks": [asdict(check) for check in checks]})
    else:
        width = max(len(check.name) for check in checks)
        for check in checks:
            say(f"{check.status:<8} {check.name:<{width}}  {check.finding}", _STYLES[check.status])
            if check.fix:
                say(f"{'':<8} {'':<{width}}  Fix: {check.fix}", _STYLES[check.status])
    has_problem = any(check.status is Status.PROBLEM for check in checks)
    raise typer.Exit(Exit.PROBLEM if has_problem else Exit.OK)
