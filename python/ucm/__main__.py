import os
import signal
import sys
from typing import Annotated

import typer

from ucm._cli.commands import (
    bench,
    demo,
    doctor,
    free,
    purge,
    replay,
    resize,
    serve,
    stat,
    top,
    verify,
    warm,
)
from ucm._cli.terminal import CommandError, Exit, remark
from ucm._errors import BadInputError, StoreError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they could show an API key
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
app.command(cls=serve.PassThrough)(serve.serve)
app.command()(demo.demo)
app.command()(bench.bench)
app.command()(doctor.doctor)
app.command()(top.top)
app.command()(stat.stat)
app.command()(verify.verify)
app.command()(purge.purge)
app.command()(free.free)
app.command()(resize.resize)
app.command(cls=warm.BarePin)(warm.warm)
app.command()(replay.replay)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"ucm {version('ucm-kv')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """UCM, a persistent KV cache for vLLM."""
    if context.invoked_subcommand != "serve" and "UNIFIED_CACHE_LOG_LEVEL" not in os.environ:
        os.environ.setdefault("UC_LOGGER_LEVEL", "warning")


def run(arguments: list[str]) -> None:
    """Ends with SystemExit."""
    try:
        app(arguments, prog_name="ucm")
    except CommandError as error:
        remark(f"ucm: {error}", "red")
        sys.exit(error.code)
    except (StoreError, OSError) as error:
        remark(f"ucm: {error}", "red")
        sys.exit(Exit.BAD_INPUT if isinstance(error, BadInputError) else Exit.UNREACHED)


def main() -> None:
    # As an exception, so that servers are stopped and scratch files removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run(sys.argv[1:])


if __name__ == "__main__":
    main()
