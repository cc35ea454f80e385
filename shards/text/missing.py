"""The message for a file that lacks the columns that a command needs. It names the cause, which may be another."""

import itertools
from collections.abc import Iterable

from polyenc_core.errors import UserError
from shards.text.headers import filled
from shards.text.inputs import InputFile
from shards.text.labels import is_plain_value, label_text, truth
from shards.text.roles import NONE
from shards.text.tables import NO_HEADER, Table, plain_readings
from shards.text.tally import Tally


def _listed(names: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in itertools.islice(filter(None, names), 20)) or "none"


def likely_columns(table: Table, roles: tuple[str, ...]) -> str:
    """A guess at --columns that leaves out no text."""
    values = {name: {label_text(row.get(name)) for row in table.head} - {""} for name in table.header}
    texts = [name for name in table.header if not all(map(is_plain_value, values[name]))]
    labels = [name for name in table.header if set(map(truth, values[name])) == {True, False}]
    texts = texts if len(texts) >= len(roles) else [str(number + 1) for number in range(len(roles))]
    given = ",".join(
        f"{role}={name}" for role, name in zip(roles, texts[-1:] if len(roles) == 1 else texts, strict=False)
    )
    if roles[-1] != "response":
        return f"--columns {given}"
    if labels:
        return f"--columns {given},label={labels[0]}"
    if further := "+".join(texts[len(roles) :]):
        return f"--columns {given},negatives={further} (without negatives, if {further} holds no wrong responses)"
    return f"--columns {given}"


def _one_object(source: InputFile, tables: list[Table], needed: str) -> str:
    inner = f" The rows in it have: {_listed(tables[-1].header)}." if len(tables) > bool(source.head_objects) else ""
    return (
        f"is one JSON object, with the keys {_listed(source.json_members or ())}, and has no rows with {needed}."
        f"{inner} Save it as JSON Lines with an object for each row, or name the keys with --columns."
    )


def _cause_and_cure(source: InputFile, needed: str, roles: tuple[str, ...]) -> str:
    tables = plain_readings(source)
    if source.is_json_lines and source.json_members is not None and not source.is_one_row:
        return _one_object(source, tables, needed)
    table = next((table for table in tables if len(table.header) > 1), tables[0] if tables else None)
    is_numbered = table is not None and table.note == NO_HEADER
    if table is None or (is_numbered and len(table.header) < len(roles)):
        what = "a tar" if source.container == "tar" else "plain text, or a single column"
        return f"has no columns for {needed}: it is {what}. Save it as a table with those, or check --format."
    if is_numbered and table.head and not source.options.columns:
        first = " | ".join(text[:30] for text in filled([table.head[0].get(name) for name in table.header]))[:200]
        return (
            f"seems to have no header, since it starts with '{first}'. "
            f"Give the columns by number, as in {likely_columns(table, roles)}."
        )
    found = "it seems to have no header, so its columns are the numbers" if is_numbered else "its columns are:"
    named = "".join(f" --columns asks for '{name}'." for name in source.options.named_columns.values() if name != NONE)
    spare = sum(map(bool, table.header)) > len(roles) and roles[-1] == "response"
    return (
        f"has no columns for {needed}; {found} {_listed(table.header)}.{named} "
        f"Name the right ones, as in --columns {','.join(f'{role}=NAME' for role in roles)}"
        f"{', with negatives=NAME or label=NAME if it has those' if spare else ''}."
    )


def missing_columns(source: InputFile, needed: str, *roles: str, otherwise: str = "") -> UserError:
    """The error for a file that lacks the columns of `needed`, which are those of `roles`."""
    if source.is_json_lines and source.json_members is None and not (source.head_objects or source.head_items):
        next(source.objects(Tally(strict=True)), None)  # Says what is wrong with the first line.
    return UserError(f"{source.path} {_cause_and_cure(source, needed, roles)}{otherwise}")
