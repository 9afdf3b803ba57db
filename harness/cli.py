"""Runs the `ucm` command in this process, which spares each call Python's start."""

import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from harness.workspace import Workspace
from ucm.__main__ import run

UCM = Path(sys.executable).with_name("ucm")


@dataclass(frozen=True)
class Outcome:
    code: object
    out: str
    err: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)

    @property
    def tiers(self) -> dict[str, Any]:
        return {tier["tier"]: tier for tier in self.json["tiers"]}


def ucm(*arguments: object, stdin: bytes = b"") -> Outcome:
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        mock.patch.dict(os.environ),
    ):
        try:
            run([str(argument) for argument in arguments])
        except SystemExit as end:
            return Outcome(end.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def write_config(workspace: Workspace, **store: Any) -> Path:
    path = workspace.root / "ucm.json"
    settings = workspace.settings(**{"cache_buffer_capacity_gb": "16MiB", **store})
    path.write_text(json.dumps(settings | {"recompute_if_faster": False}))
    return path
