"""Parsing JSON within limits: one value from a line, or the items of a document of any size."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import orjson

from polyenc_core.errors import UserError, first_line
from shards.text.files.opening import Bounded
from shards.text.read_stats import BadRecord

_OUTLINED_KEYS = 1000
# Each list of rows costs a pass over the file.
MOST_LISTS = 50
MAX_NESTING = 1024  # orjson's limit.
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


@contextmanager
def _explained(where: object, read: list[int]) -> Iterator[None]:
    import ijson

    try:
        yield
    except (ijson.JSONError, UnicodeError) as error:
        after = f" after item {read[0]}" if read else ""
        raise UserError(
            f"{where} is not valid JSON{after} ({first_line(error)}). Fix it, or download it again."
        ) from None


def json_items(utf8: IO[bytes], where: object, prefix: str | None) -> Iterator[tuple[int, Any]]:
    """The values at ijson's `prefix`, or without one the keys and values of the file's object; numbered from 1."""
    import ijson

    stream, read = _Shallow(utf8, f"An item of {where}"), [0]
    parse = ijson.kvitems if prefix is None else ijson.items
    with _explained(where, read):
        for read[0], item in enumerate(parse(stream, prefix or "", use_float=True, multiple_values=True), 1):
            stream.renew()
            yield read[0], item


@dataclass
class Member:
    """A value in an object, by ijson's event for it, and the event or the key of its first item."""

    event: str
    first_item: str = ""
    length: int = 0
    # The paths of the lists of objects that it is or holds, outside any other list.
    lists: list[str] = field(default_factory=list)


def outline(utf8: IO[bytes], where: object) -> dict[str, Member] | None:
    """The first members of the object that a file holds, without loading them. None if other objects follow it."""
    import ijson

    stream, is_closed, previous = _Shallow(utf8, f"A text in {where}"), False, ""
    keys: list[str | None] = []  # The current key of each open object, and None for each open list.
    members: dict[str, Member] = {}
    member = Member("")
    with _explained(where, []):
        for event, value in ijson.basic_parse(stream, use_float=True, multiple_values=True):
            stream.renew()
            if is_closed:
                return None
            if event in ("end_map", "end_array"):
                keys.pop()
                is_closed = not keys
            elif len(keys) == 1 and event != "map_key":
                members[str(keys[0])] = member = Member(event)
            elif len(keys) == 1 and len(members) == _OUTLINED_KEYS:
                break
            elif len(keys) == 2:
                member.first_item = member.first_item or (value if event == "map_key" else event)
                member.length += 1
            if event == "map_key":
                keys[-1] = value
            elif event in ("start_map", "start_array"):
                opens_rows = (previous, event) == ("start_array", "start_map") and keys.count(None) == 1
                if opens_rows and len(member.lists) <= MOST_LISTS:
                    member.lists.append(".".join(map(str, keys[:-1])))
                keys.append("" if event == "start_map" else None)
            previous = event
    return members
