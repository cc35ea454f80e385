"""The message for a file that lacks the columns that a command needs. It names the cause, which may be another."""

import itertools
import json
from collections.abc import Iterable

from polyenc_core.errors import UserError
from shards.text.columns.labels import is_plain_value, label_text, truth
from shards.text.columns.mapping import advice
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats
from shards.text.roles import NONE, WHOLE_FILE, are_speakers, find_roles
from shards.text.tables.table import NO_HEADER, Table, filled, plain_readings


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


def conversation_advice(source: InputFile) -> str:
    return (
        "has a speaker and a text in each row, and no column that says which rows are one conversation. "
        f"If they all are, add {advice(source, conversation=WHOLE_FILE)}. "
        f"Or else name it with {advice(source, conversation='NAME')}."
    )


def likeliest_table(source: InputFile) -> Table | None:
    tables = plain_readings(source)
    # The rows under a key, and not the object around them.
    tables = [table for table in tables if table.name] or tables
    return next((table for table in tables if len(table.header) > 1), tables[0] if tables else None)


def _is_nested(table: Table, texts_needed: int) -> bool:
    """Whether its texts lie inside objects, where --columns cannot reach them."""
    cells = [(name, cell) for row in table.head for name, cell in row.items()]
    items = [(name, item) for name, cell in cells for item in (cell[:1] if isinstance(cell, list) else [cell])]
    texts = {name for name, item in items if isinstance(item, str) and not is_plain_value(label_text(item))}
    return len(texts) < texts_needed and any(isinstance(item, dict | list) for _, item in items)


def _cause_and_cure(source: InputFile, needed: str, roles: tuple[str, ...]) -> str:
    table, named = likeliest_table(source), source.options.named_columns
    native = f"to JSON Lines, with {json.dumps(dict.fromkeys(roles, '...'))} on each line."
    is_numbered = table is not None and table.note == NO_HEADER
    if table is None or (is_numbered and len(table.header) < len(roles)):
        is_object = source.json_members is not None
        what = "a tar" if source.container == "tar" else "one JSON object" if is_object else "plain text, or one column"
        return f"is not a known format for {needed}: it is {what}. Convert it {native}"
    if is_numbered and table.head and not named:
        first = " | ".join(text[:30] for text in filled([table.head[0].get(name) for name in table.header]))[:200]
        if source.is_json and are_speakers([[row.get("1") for row in table.head]]):
            named_columns = advice(source, conversation=WHOLE_FILE, speaker="1", text=table.header[-1])
            return f"seems to have a speaker first in each row. If all rows are one conversation, add {named_columns}."
        return (
            f"seems to have no header, since it starts with '{first}'. "
            f"To give the columns by number, add {likely_columns(table, roles)}."
        ) + " If each row is a conversation, add --columns turns=turns." * source.is_json
    found = f"the rows under {table.name} have:" if table.name else "its columns are:"
    found = "it seems to have no header, so its columns are the numbers" if is_numbered else found
    if not named and _is_nested(table, len(roles)):
        return f"is not a known format for {needed}; {found} {_listed(table.header)}. Convert it {native}"
    has_turns = len(find_roles(table.header, named, "speaker", "text")) == 2
    if has_turns and named.keys() <= {"speaker", "text", "time"} and "response" in roles:
        return conversation_advice(source)
    asked = "".join(f" --columns asks for '{name}'." for name in named.values() if name != NONE)
    spare = sum(map(bool, table.header)) > len(roles) and roles[-1] == "response"
    return (
        f"has no columns for {needed}; {found} {_listed(table.header)}.{asked} "
        f"Name the right ones, as in --columns {','.join(f'{role}=NAME' for role in roles)}"
        f"{', with negatives=NAME or label=NAME if it has those' if spare else ''}. If none fit, convert it {native}"
    )


def missing_columns(source: InputFile, needed: str, *roles: str, otherwise: str = "") -> UserError:
    """The error for a file that lacks the columns of `needed`, which are those of `roles`."""
    if source.is_json_lines and source.json_members is None and not (source.head_objects or source.head_items):
        next(source.objects(ReadStats(strict=True)), None)  # Says what is wrong with the first line.
    return UserError(f"{source.path} {_cause_and_cure(source, needed, roles)}{otherwise}")
