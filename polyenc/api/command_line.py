"""From a function's arguments to its command's."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from polyenc.api.running import run_command
from polyenc.api.signatures import Given
from polyenc_core.errors import UserError
from polyenc_core.settings import Settings
from shards.text.in_memory import save_rows

Options = TypeVar("Options", bound=Settings)
Read = TypeVar("Read")
# `from` is a word of Python's own.
_OTHER_SPELLINGS = {"from_run": "--from"}


def is_location(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _text(key: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    if key == "columns" and isinstance(value, Mapping):
        return ",".join(f"{role}={name}" for role, name in value.items())
    if isinstance(value, re.Pattern) or (isinstance(value, Iterable) and not isinstance(value, str)):
        raise UserError(f"{key} cannot be a {type(value).__name__}. `help` of the function gives its type.")
    return "null" if value is None else str(value)


def _words(key: str, value: object, settings: type[Settings]) -> Iterator[str]:
    """None leaves out a key that has a flag, and is `null` for the others, as on the command line."""
    is_key = key in settings.model_fields
    is_several = is_key and settings.is_list(key) and isinstance(value, Iterable) and not isinstance(value, str)
    flag = _OTHER_SPELLINGS.get(key, f"--{key.replace('_', '-')}")
    items = list(value) if is_several and isinstance(value, Iterable) else [value]
    if is_key and settings.trait(key, "flag") is None:
        yield f"--set={key}={','.join(_text(key, item) for item in items)}"
    elif isinstance(value, bool) and not (is_key and settings.trait(key, "flag")):
        yield from [flag] if value else []
    elif value is not None:
        yield from (f"{flag}={_text(key, item)}" for item in items)


def _reworded(folder: str, line: str) -> str:
    """The user has never seen the temporary files, so messages name the argument instead."""
    return re.sub(rf"{re.escape(folder)}/([\w-]+)\.jsonl?", r"<\1>", line)


def _redacts(given: Given) -> bool:
    """Such rows stay in memory. Redacting each cell instead would also change ids, times and labels."""
    recipe = Path(given.get("recipe") or "")
    return bool(given.get("redact")) or (recipe.is_file() and b"redact" in recipe.read_bytes())


def read_here(read: Callable[[str, Options], Read], settings: type[Options], given: Given, name: str) -> Read:
    """Read the input `name` in this process. The other keywords are settings."""
    data = given.pop(name)
    values = {key: _text(key, own) if key == "columns" else own for key, own in given.items() if own is not None}
    options = settings.build(values)
    if is_location(data):
        return read(_text(name, data), options)
    with tempfile.TemporaryDirectory(prefix="polyenc-") as folder, ExitStack() as stack:
        try:
            return read(str(save_rows(data, Path(folder), name, stack if _redacts(given) else None)), options)
        except UserError as error:
            raise UserError(_reworded(folder, str(error))) from None


def call(command: Sequence[str], settings: type[Settings], given: Given, inputs: Given, positional: Given) -> str:
    """Run `command`, and return its stdout. The values of `inputs` and `positional` may be data in memory."""
    with tempfile.TemporaryDirectory(prefix="polyenc-") as folder, ExitStack() as stack:
        in_memory = stack if _redacts(given | positional) else None

        def saved(values: Given) -> Given:
            return {
                name: value if is_location(value) else save_rows(value, Path(folder), name, in_memory)
                for name, value in values.items()
                if value is not None
            }

        flags = [word for key, value in (given | saved(inputs)).items() for word in _words(key, value, settings)]
        last = [_text(name, value) for name, value in saved(positional).items()]
        return run_command([*command, *flags, *(["--", *last] if last else [])], partial(_reworded, folder))
