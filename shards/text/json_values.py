"""Parsing JSON within limits: one value from a line, or the items of an array of any size."""

import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import orjson

from polyenc_core.errors import UserError, first_line
from shards.text.opening import Bounded
from shards.text.tally import BadRecord

MAX_NESTING = 1024  # orjson's own limit.
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def parse_json(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        reason = error.msg
    if "depth" in reason or "recursion" in reason:
        raise BadRecord(f"nested deeper than the limit of {MAX_NESTING}")
    try:
        # Python writes NaN, and an emoji cut in two leaves half a surrogate pair. orjson refuses both.
        value = json.loads(text, parse_constant=lambda _: None)
        return orjson.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        raise BadRecord(f"not valid JSON ({reason})") from None


class _Shallow(Bounded):
    """Checks the nesting before ijson sees it, whose memory grows with the square of the depth."""

    _depth, _in_string, _backslash = 0, False, b""

    def read(self, size: int) -> bytes:
        data = super().read(size)
        plain = (self._backslash + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if plain.endswith(b"\\") else b""
        pieces = plain.split(b'"')
        depths = _DEPTH_CHANGE[np.frombuffer(b"".join(pieces[self._in_string :: 2]) + b" ", np.uint8)].cumsum()
        if self._depth + depths.max() > MAX_NESTING:
            raise UserError(f"{self.what} is nested deeper than the limit of {MAX_NESTING}. Check the file.")
        self._depth += int(depths[-1])
        self._in_string ^= len(pieces) % 2 == 0
        return data


def array_items(utf8: IO[bytes], where: object) -> Iterator[tuple[int, Any]]:
    """Each item with its number, counted from 1."""
    import ijson

    stream, number = _Shallow(utf8, f"An item of {where}"), 0
    try:
        for number, item in enumerate(ijson.items(stream, "item", use_float=True), 1):
            stream.renew()
            yield number, item
    except (ijson.JSONError, UnicodeError) as error:
        raise UserError(
            f"{where} is not valid JSON after item {number} ({first_line(error)}). Fix it, or download it again."
        ) from None
