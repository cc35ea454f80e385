"""Lists that a table's cell spells out, as JSON, pandas or numpy write them."""

import ast
import re
import warnings
from typing import Any

import orjson

from shards.text.read_stats import BadRecord

# One that is never closed matches too, or the search would start again at each escaped quote in it.
_STRING = re.compile(r"""('(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?)""")
# Python's parser takes a few hundred bytes for each character.
_LONGEST = 2**20


def _python_list(text: str) -> Any:
    """numpy leaves out the commas, and Python would then join ['a' 'b'] into one text."""
    pieces = _STRING.split(text)
    for index in range(0, len(pieces), 2):
        code = re.sub(r"(?<=[]}])\s+(?=[\[{])", ",", pieces[index]) if pieces[index].strip() else ","
        if "..." in code:
            raise BadRecord("a list was shortened with ... when it was saved; save the table as JSON Lines or Parquet")
        pieces[index] = re.sub(r"\barray\(|,\s*dtype=object\)", "", code)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval("".join(pieces))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def spelled_list(cell: object) -> list[Any] | None:
    """The list of texts or turns that a cell holds, if it holds one."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    text = cell.strip()
    if not re.match(r"""\[\s*["'\[{\]]""", text) or not text.endswith("]"):
        return None
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        value = _python_list(text) if len(text) < _LONGEST else None
    return value if isinstance(value, list) else None


def as_list(value: object) -> list[Any]:
    """A list, also where a cell spells one in JSON; anything else as a list of one."""
    if isinstance(value, str) and value.startswith(('["', "[{")):
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return [value]
    return value if isinstance(value, list) else [value]
