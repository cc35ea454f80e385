"""From a function's arguments to its command: the settings as JSON, and data in memory as files."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from polyenc.api.arguments import Given
from polyenc.api.running import run_command
from polyenc_core.errors import UserError
from polyenc_core.settings import Settings
from shards.text.tables.in_memory import save_rows

Options = TypeVar("Options", bound=Settings)
Read = TypeVar("Read")


def is_location(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _plain(key: str, value: Any) -> object:
    if key == "columns" and isinstance(value, Mapping):
        return ",".join(f"{role}={name}" for role, name in value.items())
    if isinstance(value, re.Pattern) or (isinstance(value, Iterable) and not isinstance(value, str)):
        raise UserError(f"{key} cannot be a {type(value).__name__}. `help` of the function gives its type.")
    return None if value is None else os.fspath(value) if is_location(value) else str(value)


def _take_keys(given: Given, settings: type[Settings]) -> Given:
    """Remove the settings from `given`. As on the command line, None or a switch's False leaves a flag out."""
    keys: Given = {}
    for key in [key for key in given if key in settings.model_fields]:
        value, flag = given.pop(key), settings.trait(key, "flag")
        if (value is None and flag is not None) or (value is False and flag == ""):
            continue
        if not settings.is_list(key):
            keys[key] = _plain(key, value)
        elif items := list(value) if isinstance(value, Iterable) and not is_location(value) else [value]:
            keys[key] = [_plain(key, item) for item in items]
    return keys


def _flag(key: str, value: object) -> str:
    """For an argument that is no setting, such as `out`. `from` is a keyword of Python."""
    flag = "--from" if key == "from_run" else f"--{key.replace('_', '-')}"
    return flag if value is True else f"{flag}={_plain(key, value)}"


def _reworded(folder: str, line: str) -> str:
    """The user has never seen the temporary files, so messages name the argument instead."""
    return re.sub(rf"{re.escape(folder)}/([\w-]+)\.jsonl?", r"<\1>", line)


def _redacts(given: Given) -> bool:
    """Such rows stay in memory. Redacting each cell instead would also change ids, times and labels."""
    recipe = Path(given.get("recipe") or "")
    return bool(given.get("redact")) or (recipe.is_file() and b"redact" in recipe.read_bytes())


def _saved(data: Any, name: str, folder: str, in_memory: ExitStack | None) -> str:
    return str(os.fspath(data if is_location(data) else save_rows(data, Path(folder), name, in_memory)))


def read_here(read: Callable[[str, Options], Read], settings: type[Options], given: Given, name: str) -> Read:
    """Read the input `name` in this process. The other keywords are settings."""
    with tempfile.TemporaryDirectory(prefix="polyenc-") as folder, ExitStack() as stack:
        path = _saved(given[name], name, folder, stack if _redacts(given) else None)
        try:
            return read(path, settings.build(_take_keys(given, settings)))
        except UserError as error:
            raise UserError(_reworded(folder, str(error))) from None


def call(command: Sequence[str], settings: type[Settings], given: Given, inputs: Given, positional: Given) -> str:
    """Run `command`, and return its stdout. The values of `inputs` and `positional` may be data in memory."""
    with tempfile.TemporaryDirectory(prefix="polyenc-") as folder, ExitStack() as stack:
        save = partial(_saved, folder=folder, in_memory=stack if _redacts(given | positional) else None)
        others = given | {name: save(data, name) for name, data in inputs.items() if data is not None}
        last = [save(data, name) for name, data in positional.items() if data is not None]
        keys = json.dumps(_take_keys(others, settings))
        flags = [_flag(key, value) for key, value in others.items() if value is not None and value is not False]
        return run_command([*command, *flags, *(["--", *last] if last else [])], keys, partial(_reworded, folder))
