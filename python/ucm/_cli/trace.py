"""Traces in the form of Mooncake's from FAST'25: a JSON object for each request.

`hash_ids` names its blocks, head first, each with its prefix or by its own tokens alone.
`timestamp`, in milliseconds, `input_length` and `output_length` may be left out. A server's own
trace also has `block_tokens`, and lists its requests as they ended.
"""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ucm._cli.terminal import CommandError

_BETWEEN = re.compile(r"[\s,\ufeff]*")  # joined files keep their byte-order marks


class TraceError(CommandError):
    pass


@dataclass(frozen=True)
class Request:
    blocks: list[int]  # a number from 0 for each prefix, in the order in which they first come
    milliseconds: float | None = None
    input_length: int | None = None
    output_length: int | None = None
    hash_ids: list[int] = field(default_factory=list, compare=False)
    block_tokens: int | None = None
    tenant: bytes = bytes(16)  # its tag


def _is_whole(value: Any) -> bool:
    """A data frame may have turned it into a float."""
    return type(value) is int or (type(value) is float and value.is_integer() and value < 2**53)


def _length(entry: dict[str, Any], key: str) -> int | None:
    if (length := entry.get(key)) is None:
        return None
    if not _is_whole(length) or length < 0:
        raise TraceError(f"its {key} is {length!r:.40}: give a whole number of tokens")
    return int(length)


def _blocks(ids: list[int], numbers: dict[tuple[int, int], int]) -> list[int]:
    blocks: list[int] = []
    for each in ids:  # KV depends on all that comes before it
        blocks.append(numbers.setdefault((blocks[-1] if blocks else -1, each), len(numbers)))
    return blocks


def _request(entry: object, numbers: dict[tuple[int, int], int]) -> Request:
    ids = entry.get("hash_ids") if isinstance(entry, dict) else None
    if not (isinstance(entry, dict) and isinstance(ids, list) and all(map(_is_whole, ids))):
        raise TraceError("it needs hash_ids, a list of whole numbers")
    stamp = entry.get("timestamp")
    if stamp is not None and (type(stamp) not in (int, float) or not 0 <= stamp < 9e12):
        raise TraceError(f"its timestamp is {stamp!r:.40}: give milliseconds, from 0 on")
    if (size := _length(entry, "block_tokens")) is not None and not 1 <= size <= 1 << 20:
        raise TraceError(f"its block_tokens is {size}: give from 1 to 1048576")
    lengths = _length(entry, "input_length"), _length(entry, "output_length")
    return Request(_blocks(ids, numbers), stamp, *lengths, list(map(int, ids)), size)


def _requests(text: str) -> Iterator[Request]:
    """Takes one object a line, objects over several lines, or one array of them."""
    decoder, numbers = json.JSONDecoder(), dict[tuple[int, int], int]()
    array = re.match(r"\s*\[(?=\s*\{)", text)
    at, text = (array.end(), text.rstrip().removesuffix("]")) if array else (0, text)
    while (gap := _BETWEEN.match(text, at)) and (start := gap.end()) < len(text):
        try:
            try:
                entry, at = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is too large").lower()
                if "\0" in text:
                    raise TraceError("it has NUL bytes, as UTF-16 does: save it as UTF-8") from None
                raise TraceError(f"it is not JSON ({cause}): give one object a line") from None
            yield _request(entry, numbers)
        except TraceError as error:
            line = len(re.findall(r"\r\n?|\n", text[:start])) + 1
            raise TraceError(f"line {line}: {error}") from None


def read_trace(path: Path) -> list[Request]:
    """`-` is stdin."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TraceError(f"cannot read {path} ({cause}): give a whole trace's path") from None
    try:
        requests = [each for each in _requests(content.decode("utf-8-sig")) if each.blocks]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TraceError(f"{path}, line {line}: not JSON in UTF-8: save it as UTF-8") from None
    except TraceError as error:
        raise TraceError(f"{path}, {error}") from None
    if not requests:
        raise TraceError(f"{path} names no block: give a trace with hash_ids")
    if len({each.block_tokens for each in requests}) > 1:
        raise TraceError(f"{path} mixes several block_tokens: replay each server's trace alone")
    if requests[0].block_tokens:
        requests.sort(key=lambda each: each.milliseconds or 0)
        numbers: dict[tuple[int, int], int] = {}
        return [replace(each, blocks=_blocks(each.hash_ids, numbers)) for each in requests]
    return requests
