"""Options that several commands have."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli.terminal import remark

if TYPE_CHECKING:
    from ucm._settings.config import ConnectorConfig

Config = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="UCM's config. Else UCM_CONFIG_FILE, else the defaults."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api-key", metavar="KEY", help="The server's. Else OPENAI_API_KEY, else VLLM_API_KEY."
    ),
]
BytesPerToken = Annotated[
    str | None,
    typer.Option("--bytes-per-token", metavar="SIZE", help="A token's KV, instead of --model's."),
]


def load_config(file: Path | None) -> "ConnectorConfig":
    from ucm._settings.config import FILE_KEY, read_config

    config = read_config({FILE_KEY: str(file)} if file else None)
    for warning in config.warnings:
        remark(warning, "yellow")
    return config
