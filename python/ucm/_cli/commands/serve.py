import itertools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from ucm._cli import options
from ucm._cli.local_server import VLLM, require_vllm, ucm_flags
from ucm._cli.terminal import CommandError

if TYPE_CHECKING:
    from ucm._settings.config import ConnectorConfig

_SGLANG_PAGE_TOKENS = 64  # its own default is 1, and each page is a record


class PassThrough(TyperCommand):
    """Parses nothing but a lone --help, so that `--help=all` and `-tp` reach vLLM as typed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_help = args[-1:] in (["--help"], ["-h"]) and len(args) <= 2
        return super().parse_args(ctx, args[-1:] if wants_help else ["--", *args])


def _vllm(
    theirs: Sequence[str], _config: "ConnectorConfig", settings: Mapping[str, str] | None
) -> list[str]:
    require_vllm()
    return [str(VLLM), "serve", *theirs, *ucm_flags(settings)]


def _sglang(
    theirs: Sequence[str], config: "ConnectorConfig", settings: Mapping[str, str] | None
) -> list[str]:
    from ucm._settings.config_file import read_config_file
    from ucm.integration.sglang._config import KEY, check_features
    from ucm.integration.sglang._versions import check_version
    from ucm.integration.sglang.plugin import BACKEND

    check_features(config)
    check_version()
    files = [file for flag, file in itertools.pairwise(theirs) if flag == "--config"]
    filed = [f"--{key}" for file in files for key in read_config_file(file, "--config")]
    has_page_size = any(
        each.startswith(("--page-size", "--page_size")) for each in (*theirs, *filed)
    )
    return [
        *(sys.executable, "-c", "from sglang.cli.main import main; main()", "serve", *theirs),
        *(() if has_page_size else ("--page-size", str(_SGLANG_PAGE_TOKENS))),
        *("--enable-metrics", "--enable-hierarchical-cache"),
        *("--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config"),
        json.dumps(BACKEND | ({KEY: settings} if settings else {})),
    ]


class _Engine(NamedTuple):
    command: Callable[[Sequence[str], "ConnectorConfig", Mapping[str, str] | None], list[str]]
    what_ucm_sets: str
    own_flags: Mapping[str, str]  # that would set it too, each with its shortest abbreviation


_ENGINES = {
    "vllm": _Engine(
        _vllm, "vLLM's KV connector", {"kv-transfer-config": "kv-t", "kv-offloading-size": "kv-o"}
    ),
    "sglang": _Engine(
        _sglang,
        "SGLang's storage back end",
        {
            "hicache-storage-backend": "hicache-storage-b",
            "hicache-storage-backend-extra-config": "hicache-storage-backend-",
        },
    ),
}


def _refuse_other_connector(engine: str, key: str, where: str = "") -> None:
    name = key.partition(".")[0].replace("_", "-")
    for flag, shortest in _ENGINES[engine].own_flags.items():
        if flag.startswith(name) and name.startswith(shortest):
            raise CommandError(
                f"`ucm serve` sets {_ENGINES[engine].what_ucm_sets} itself: remove "
                f"--{flag}{where}, and give UCM's settings with --config FILE; or else run "
                f"`{engine} serve`"
            )


def _take_engine(arguments: Sequence[str]) -> tuple[str, list[str]]:
    engine, others, rest = "vllm", [], iter(arguments)
    for argument in rest:
        flag, has_value, value = argument.partition("=")
        if flag == "--engine":
            engine = (value if has_value else next(rest, "")).lower()
        else:
            others.append(argument)
    if engine not in _ENGINES:
        raise CommandError(f"--engine is {engine!r:.60}: give {' or '.join(_ENGINES)}")
    return engine, others


def _is_engines(engine: str, file: str) -> bool:
    """The engine has a --config too, and the two have no key in common."""
    from ucm._settings.config import is_known_key
    from ucm._settings.config_file import read_config_file

    keys = [str(key) for key in read_config_file(file, "--config")]
    if not keys or any(key.startswith("ucm") or is_known_key(key) for key in keys):
        return False
    for key in keys:
        _refuse_other_connector(engine, key, f" from {file}")
    return True


def _split(engine: str, arguments: Sequence[str]) -> tuple[list[str], Path | None]:
    """The engine's arguments, and UCM's config."""
    theirs, ours, rest = [], [], iter(arguments)
    for argument in rest:
        flag, has_value, value = argument.partition("=")
        if flag != "--config":
            if flag.startswith("--"):
                _refuse_other_connector(engine, flag[2:])
            theirs.append(argument)
        elif not (file := value if has_value else next(rest, "")):
            raise CommandError("--config needs a file")
        elif _is_engines(engine, file):
            theirs += [argument] if has_value else [argument, file]
        else:
            ours.append(Path(file).expanduser().absolute())
    if len(ours) > 1:
        raise CommandError(f"{ours[0]} and {ours[1]} are both configs of UCM: give one")
    return theirs, ours[0] if ours else None


def serve(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="MODEL [--engine sglang] [--config FILE] [FLAGS]", hidden=True),
    ],
) -> None:
    """Run `vllm serve`, or `sglang serve`, with UCM switched on.

    UCM's config is --config FILE, else UCM_CONFIG_FILE, else the defaults. All else goes to the
    engine unchanged, as does a --config that holds its flags. `ucm serve --help=all` lists vLLM's.
    """
    from ucm._inspection.scan import tiers_of
    from ucm._settings.config import FILE_KEY

    engine, arguments = _take_engine(arguments)
    theirs, file = _split(engine, arguments)
    config = options.load_config(file)
    tiers_of(config.store)  # a mistake shows now, not after the engine has loaded
    command = _ENGINES[engine].command(theirs, config, {FILE_KEY: str(file)} if file else None)
    os.execv(command[0], command)
