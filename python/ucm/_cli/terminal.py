"""What commands print, and how they end. Results go to stdout, and all else to stderr."""

import enum
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console

_UNWRAPPED = 10_000  # columns


class Exit(enum.IntEnum):
    OK = 0
    PROBLEM = 1  # the command did its work, and found one
    BAD_INPUT = 2
    UNREACHED = 3  # a tier or a server, so the work is incomplete


class CommandError(Exception):
    """Names the cause and the fix."""

    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.code = code


def _console(file: TextIO) -> "Console":
    from rich.console import Console

    width = None if file.isatty() else _UNWRAPPED
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def _printable(text: str, file: TextIO) -> str:
    """A name or a server's message could otherwise hold escape sequences."""
    shown = "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text
    )
    encoding = file.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", style: str = "") -> None:
    _console(sys.stdout).print(_printable(text, sys.stdout), style=style, soft_wrap=True)


def remark(text: str, style: str = "") -> None:
    _console(sys.stderr).print(_printable(text, sys.stderr), style=style, soft_wrap=True)


def clear_screen() -> None:
    _console(sys.stdout).clear()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Collection[int] = (0,)
) -> None:
    """The other columns hold figures."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        is_text = index in text_columns
        table.add_column(
            header, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
        )
    for row in rows:
        table.add_row(*(_printable(cell, sys.stdout) for cell in row))
    _console(sys.stdout).print(table)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Gives a call for each step, from any thread. Shows nothing unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn() if total is None else bars.TimeRemainingColumn(),
    )
    console = _console(sys.stderr)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(_printable(title, sys.stderr), total=total)
        yield lambda: bar.advance(task)
