"""Mapping a table's columns: each is used for a role, or is reported as unused."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError
from shards.text.columns.labels import (
    IsRight,
    classify_label_column,
    is_binary_or_fraction,
    is_plain_value,
    label_parser,
    label_text,
    looks_like_a_label,
    right_value,
    truth,
)
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ColumnMapping, ReadStats
from shards.text.roles import COLUMN_NAMES, KNOWN_NAMES, NUMBERED_NEGATIVE, PATTERNS, are_speakers, columns_for
from shards.text.tables.lists import spelled_list
from shards.text.tables.table import Row, Table

SAMPLE_ROWS = 30_000
_MOST_COLUMNS = 200
_LONGEST_VALUE = 40
# Of a single turn, these tell the mood.
_MOODS = {"positive", "negative", "pos", "neg"}
ContextOf = Callable[[Row], Hashable]


@dataclass
class Columns(ColumnMapping):
    is_right: IsRight | None = None
    # Columns whose cells spell out lists.
    listed: set[str] = field(default_factory=set)
    # Columns whose turns are [speaker, text].
    with_speakers: set[str] = field(default_factory=set)

    def cells(self, row: Row, role: str) -> list[Any]:
        return [row.get(name) for name in self.used.get(role, ())]

    def cell(self, row: Row, role: str) -> Any:
        return row.get(self.used[role][0]) if role in self.used else None

    def has_label(self, row: Row) -> bool:
        return self.is_right is not None and self.used["label"][0] in row

    def is_wrong(self, row: Row) -> bool:
        return self.is_right is not None and self.has_label(row) and not self.is_right(self.cell(row, "label"))


def _brief(cell: object) -> str:
    if isinstance(cell, list | dict) or (isinstance(cell, str) and len(cell) > _LONGEST_VALUE):
        return f"#{hash(str(cell))}" if cell else ""
    return label_text(cell)


def sample(
    table: Table, names: Sequence[str], watched: Collection[str] = (), context_of: ContextOf = lambda _: None
) -> tuple[dict[str, list[str]], list[Hashable]]:
    """The first rows' values by column, and their contexts. It reads on while a `watched` column is constant."""
    values: dict[str, list[str]] = {name: [] for name in names}
    contexts: list[Hashable] = []
    constant = set(watched)
    for _, row in table.rows(ReadStats()):
        changed = {name for name in constant if contexts and _brief(row.get(name)) != values[name][0]}
        constant -= changed
        if len(contexts) < SAMPLE_ROWS or changed:
            contexts.append(None if (context := context_of(row)) is None else hash(context))
            for name in names:
                values[name].append(_brief(row.get(name)))
        elif not constant:
            break
    return values, contexts


def holds_text(table: Table, name: str) -> bool:
    """`target` may be a response or a 0, and `rejected` a response or a no."""
    values = {_brief(row.get(name)) for row in table.head} - {""}
    return not values or not all(map(is_plain_value, values))


def holds_lists(table: Table, name: str) -> bool:
    cells = [cell for row in table.head if (cell := row.get(name)) not in (None, "")]
    try:
        return bool(cells) and all(spelled_list(cell) is not None for cell in cells)
    except BadRecord:
        return True


def _is_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2


def _names_speakers(table: Table, name: str) -> bool:
    """A single row cannot tell [speaker, text] from [question, answer]."""
    conversations = []
    for row in table.head:
        with suppress(BadRecord):
            conversations.append(spelled_list(row.get(name)) or [])
    are_pairs = all(_is_pair(turn) for turns in conversations for turn in turns)
    return are_pairs and are_speakers([[speaker for speaker, _ in turns] for turns in conversations])


def advice(source: InputFile, **roles: str) -> str:
    """The user's --columns with more roles, so that following it undoes nothing."""
    return "--columns " + ",".join(f"{role}={name}" for role, name in {**source.options.named_columns, **roles}.items())


def choose_one(source: InputFile, table: Table, role: str, fitting: list[str]) -> list[str]:
    """Of the columns that fit a role, the one that is meant. Where that is in doubt, the user must say."""
    if len(fitting) < 2 or role in source.options.named_columns:
        return fitting
    rivals = [name for name in fitting if name in COLUMN_NAMES[role]] or fitting
    if len(rivals) > 1:
        values, _ = sample(table, rivals, watched=rivals)
        # An empty column, a number, one text for all rows or a copy is no rival.
        filled = [name for name in rivals if any(values[name])] or rivals[:1]
        texts = [name for name in filled if name == filled[0] or holds_text(table, name)]
        varied = [name for name in texts if len(set(values[name])) > 1] or texts
        rivals = [name for name in varied if name == varied[0] or values[name] != values[varied[0]]]
    if len(rivals) > 1:
        both = f", or join them with {advice(source, **{role: '+'.join(rivals)})}" if role != "response" else ""
        raise UserError(
            f"{source.path}: the columns {' and '.join(rivals)} could each be the {role}. "
            f"Choose one, as in {advice(source, **{role: rivals[-1]})}{both}."
        )
    return rivals


def _shown(values: Sequence[str]) -> str:
    distinct = [value for value in dict.fromkeys(values) if value and not value.startswith("#")]
    return ", ".join(distinct[:5]) + (", ..." if len(distinct) > 5 else "")


def _label_advice(source: InputFile, name: str, values: Sequence[str]) -> str:
    if right := right_value(name, values):
        return advice(source, label=f"{name}:{right}")
    if is_binary_or_fraction(values):
        return f"{advice(source, label=name)} (1, true, or 0.5 and more is right)"
    return f"{advice(source, label=f'{name}:VALUE')} with the right value, or {name}:N+ for N and more"


def _use_named_label(source: InputFile, table: Table, columns: Columns, name: str) -> None:
    written = source.options.named_columns["label"]
    right = "" if written == name else written.partition(":")[2]
    columns.used["label"], columns.is_right = [name], label_parser(name, right)
    if holds_lists(table, name):
        return
    values = sample(table, [name])[0][name]
    if right:
        # Where only the right rows are marked, a gap is no oversight.
        columns.is_right = label_parser(name, right, gaps_are_wrong=set(values) == {"", label_text(right)})
    elif sum(is_binary_or_fraction([value]) for value in values) < 0.9 * len(values):
        raise UserError(
            f"{source.path}: the label {name} holds {_shown(values)}, so it is not clear which rows are right. "
            f"Say it with {_label_advice(source, name, values)}."
        )


def _may_be_label(table: Table, name: str) -> bool:
    """Whether a column is worth a pass over the file. Most are not, as their first rows show."""
    return looks_like_a_label(name) or name.isdecimal() or len({_brief(row.get(name)) for row in table.head} - {""}) < 3


def _find_label(source: InputFile, table: Table, columns: Columns, context_of: ContextOf, asks: bool) -> None:
    names = [name for name in columns.unused[:_MOST_COLUMNS] if _may_be_label(table, name)]
    names = [name for name in names if looks_like_a_label(name) or name not in source.options.field_columns]
    if not names:
        return
    names.sort(key=lambda name: name not in COLUMN_NAMES["label"])
    labels = [name for name in names if name in COLUMN_NAMES["label"]]
    if (
        labels
        and holds_lists(table, labels[0])
        and all(holds_lists(table, n) for n in columns.used.get("response", "?"))
    ):
        # One for each of a row's responses.
        columns.used["label"], columns.is_right = labels[:1], label_parser(labels[0])
        return
    # A file may be sorted by its label.
    watched = [name for name in labels if not any(truth(_brief(row.get(name))) for row in table.head)]
    values, contexts = sample(table, names, watched, context_of)
    for name in names:
        action, shown = classify_label_column(name, values[name], contexts, table.header), _shown(values[name])
        is_settled = columns.is_right is not None or "negatives" in columns.used or not asks
        is_mood = "text" in columns.used and _MOODS.intersection(values[name])
        if action == "use" and columns.is_right is None and not is_mood:
            columns.used["label"], columns.is_right = [name], label_parser(name)
        elif action == "ask" and not is_settled:
            raise UserError(
                f"{source.path}: the column {name} ({shown}) may say which rows are right, and is not used. "
                f"If it does, add {_label_advice(source, name, values[name])}. "
                f"If every row is right, add {advice(source, label='none')}."
            )


def empty_columns(source: InputFile, table: Table, used: dict[str, list[str]]) -> str:
    """What to say of a role without which no row can be used, if all the first rows lack it."""
    for role in ("context", "response", "text"):
        cells = [row.get(name) for row in table.head for name in used.get(role, ())]
        is_empty = bool(cells) and all(cell in (None, "") for cell in cells)
        # Preferences may hold their context in the response.
        if len(table.head) > 1 and is_empty and used.get("response") != ["chosen"]:
            return (
                f"the column {'+'.join(used[role])} is empty in all of the first {len(table.head)} rows. "
                f"Fill it, or name another as the {role} with {advice(source, **{role: 'NAME'})}."
            )
    return ""


def mapped_columns(
    source: InputFile,
    table: Table,
    used: dict[str, list[str]],
    context_of: ContextOf | None = None,
    asks: bool = True,
) -> Columns:
    """`used`, and the label if there is one. `context_of` is None for rows that hold no response, such as prose."""
    named = source.options.named_columns
    columns = Columns(table.header, used, table.note)
    if label := columns_for("label", table.header, named) if "label" in named else None:
        _use_named_label(source, table, columns, label[0])
    elif "label" not in named and context_of and columns.unused:
        _find_label(source, table, columns, context_of, asks)
    if table.is_flat:
        names = (name for role in ("context", "response", "label") for name in used.get(role, ()))
        columns.listed = {name for name in names if holds_lists(table, name)}
    # Nobody writes a plain text in these roles to look like a list.
    columns.listed.update(name for role in ("negatives", "candidates", "turns") for name in used.get(role, ()))
    names = (name for role in ("context", "turns") for name in used.get(role, ()))
    columns.with_speakers = {name for name in names if _names_speakers(table, name)}
    return columns


def _may_matter(name: str) -> bool:
    return name in KNOWN_NAMES or looks_like_a_label(name) or bool(NUMBERED_NEGATIVE.fullmatch(name))


def _each_question(row: Row, columns: Columns, stats: ReadStats) -> list[Row]:
    """An intent's patterns are ways to ask one question, and no conversation."""
    if columns.used.get("context") != [PATTERNS] or not isinstance(patterns := row.get(PATTERNS), list):
        return [row]
    if not any(patterns):
        stats.drop("an intent without patterns")
    return [row | {PATTERNS: pattern} for pattern in patterns if pattern]


def _with_lists_read(row: Row, columns: Columns) -> Row:
    lists = {name: found for name in columns.listed if (found := spelled_list(row.get(name))) is not None}
    for name in columns.with_speakers:
        if isinstance(turns := lists.get(name, row.get(name)), list):
            lists[name] = [{"speaker": turn[0], "text": turn[1]} if _is_pair(turn) else turn for turn in turns]
    return row | lists if lists else row


def _rows_of_part(
    source: InputFile, table: Table, choose: Callable[[Table], Columns], stats: ReadStats, where: Path
) -> Iterator[tuple[int, Row, Columns]]:
    columns = stats.mappings[where] = choose(table)
    known = set(table.header)
    for line, row in source.limit.take(
        table.rows(stats), lambda item: sum(len(str(cell)) for cell in item[1].values())
    ):
        if not known.issuperset(row) and len(known) < _MOST_COLUMNS:
            new = [name for name in row if name not in known]
            known.update(new)
            table = replace(table, header=[*table.header, *new])
            columns = choose(table) if any(map(_may_matter, new)) else replace(columns, header=table.header)
            stats.mappings[where] = columns
        try:
            row = _with_lists_read(row, columns)
        except BadRecord as error:
            stats.bad(source.path, line, str(error))
        else:
            yield from ((line, question, columns) for question in _each_question(row, columns, stats))


def rows_with_columns(
    source: InputFile, table: Table, choose: Callable[[Table], Columns], stats: ReadStats
) -> Iterator[tuple[int, Row, Columns]]:
    """Each row, with its lists read. The columns are chosen again for each tab, and when JSON brings a new key."""
    for part in table.parts or [table]:
        stats.part = f"{part.name}, " if table.parts else ""
        is_like_the_first = part.header == table.header
        where = source.path if is_like_the_first else Path(f"{source.path}, {part.name}")
        yield from _rows_of_part(source, part, choose, stats, where)
    stats.part = ""
