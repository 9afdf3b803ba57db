import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ucm._cli import options
from ucm._cli.local_server import VLLM, require_vllm, ucm_flags
from ucm._cli.terminal import CommandError

_OWN_CONNECTOR = ("kv-transfer-config", "kv-offloading-size")  # each makes vLLM choose one


class PassThrough(TyperCommand):
    """Parses nothing but a lone --help, so that `--help=all` and `-tp` reach vLLM as typed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_help = args[-1:] in (["--help"], ["-h"]) and len(args) <= 2
        return super().parse_args(ctx, args[-1:] if wants_help else ["--", *args])


def _refuse_other_connector(name: str, where: str = "") -> None:
    name = name.partition(".")[0].replace("_", "-")
    for flag in _OWN_CONNECTOR:
        if flag.startswith(name) and len(name) >= len("kv-t"):
            raise CommandError(
                f"`ucm serve` sets vLLM's KV connector itself: remove --{flag}{where}, and give "
                "UCM's settings with --config FILE; or else run `vllm serve`"
            )


def _is_vllms(file: str) -> bool:
    """vLLM has a --config too, and the two have no key in common."""
    from ucm._settings.config import is_known_key
    from ucm._settings.config_file import read_config_file

    keys = [str(key) for key in read_config_file(file, "--config")]
    if not keys or any(key.startswith("ucm") or is_known_key(key) for key in keys):
        return False
    for key in keys:
        _refuse_other_connector(key, f" from {file}")
    return True


def _split(arguments: Sequence[str]) -> tuple[list[str], Path | None]:
    """vLLM's arguments, and UCM's config."""
    theirs, ours, rest = [], [], iter(arguments)
    for argument in rest:
        flag, has_value, value = argument.partition("=")
        if flag != "--config":
            if flag.startswith("--"):
                _refuse_other_connector(flag[2:])
            theirs.append(argument)
        elif not (file := value if has_value else next(rest, "")):
            raise CommandError("--config needs a file")
        elif _is_vllms(file):
            theirs += [argument] if has_value else [argument, file]
        else:
            ours.append(Path(file).expanduser().absolute())
    if len(ours) > 1:
        raise CommandError(f"{ours[0]} and {ours[1]} are both configs of UCM: give one")
    return theirs, ours[0] if ours else None


def serve(
    arguments: Annotated[
        list[str], typer.Argument(metavar="MODEL [--config FILE] [vLLM's flags]", hidden=True)
    ],
) -> None:
    """Run `vllm serve` with UCM switched on.

    UCM's config is --config FILE, else UCM_CONFIG_FILE, else the defaults. All else goes to vLLM
    unchanged, as does a --config that holds vLLM's flags. `ucm serve --help=all` lists them.
    """
    from ucm._inspection.scan import tiers_of
    from ucm._settings.config import FILE_KEY

    theirs, file = _split(arguments)
    tiers_of(options.load_config(file).store)  # a mistake shows now, not after vLLM has loaded
    require_vllm()
    ours = ucm_flags({FILE_KEY: str(file)} if file else None)
    os.execv(VLLM, [str(VLLM), "serve", *theirs, *ours])
