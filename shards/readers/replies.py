"""Tables in which each row names the row that it replies to: ConvoKit's `utterances.jsonl`, tweets, forums, OASST."""

import itertools
import re
from collections.abc import Iterator
from functools import partial

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers.chat import is_right_turn
from shards.readers.records import Reader, Record
from shards.readers.threads import assemble_thread, is_deleted
from shards.readers.turns import may_respond
from shards.text.columns.mapping import Columns, advice, mapped_columns, rows_with_columns
from shards.text.columns.missing import missing_columns
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord, ReadStats, ignoring_bad_input
from shards.text.roles import COLUMN_NAMES, Named, columns_for, find_roles, has_named_columns
from shards.text.tables.table import Table, cell_text, name_text, open_table

_ROLES = ("id", "parent", "text", "speaker", "conversation")
_FILTERS = ("reply_role", "drop_deleted")
_SAMPLE_ROWS, _MOST_COLUMNS = 10_000, 50
# pandas writes 7.0 in a column of numbers with gaps, and Reddit puts a kind before the parent's id.
_DECORATION = re.compile(r"^t[13]_|(?<=\d)\.0$")


def _link(cell: object, what: str) -> str:
    return _DECORATION.sub("", cell_text(cell, what).strip())


def _has_links(named: Named, table: Table) -> bool:
    roles = find_roles(table.header, named, "parent", "text")
    return len(roles) == 2 and has_named_columns(table.header, named)


def _linked_column(table: Table, named: Named) -> tuple[str, float]:
    """The column whose values the first rows' links name most often, and the fraction of rows that it links."""
    link = columns_for("parent", table.header, named)[0]
    names = dict.fromkeys([link, *columns_for("id", table.header, named), *table.header[:_MOST_COLUMNS]])
    values: dict[str, list[str]] = {name: [] for name in names}
    with ignoring_bad_input():
        for _, row in itertools.islice(table.rows(ReadStats()), _SAMPLE_ROWS):
            for name, column in values.items():
                column.append(_link(name_text(row.get(name))[:100], name))
    parents = values.pop(link)

    def linked(name: str) -> float:
        ids = set(values[name]) - {""}
        if len(ids) < 0.9 * len(parents) or not ids:
            return 0
        links = zip(values[name], parents, strict=True)
        return sum(parent in ids and parent != child for child, parent in links) / len(parents)

    return max(((name, linked(name)) for name in values), key=lambda found: found[1])


def _recognises(source: InputFile) -> bool:
    """Passages may name their document as their parent, and a chat may link only its few quoted replies."""
    named = source.options.named_columns
    if named.keys() & {"context", "response", "turns"} or not (table := open_table(source, partial(_has_links, named))):
        return False
    if "parent" in named or len(find_roles(table.header, named, "context", "response", others=False)) == 2:
        return "parent" in named
    is_in_one_chat = "conversation" in named or table.name.rpartition(".")[2] in COLUMN_NAMES["turns"]
    is_chat = is_in_one_chat or columns_for("conversation", table.header, named, others=False)
    return _linked_column(table, named)[1] > (0.4 if is_chat else 0)


def _is_convokit(source: InputFile) -> bool:
    return source.has_keys("id", "text", "reply-to") or source.has_keys("id", "text", "reply_to")


def _table(source: InputFile) -> Table:
    named = source.options.named_columns
    if (table := open_table(source, partial(_has_links, named))) is None:
        raise missing_columns(source, "an id, the id that it replies to, and a text", "id", "parent", "text")
    return table


def _columns(source: InputFile, table: Table) -> Columns:
    named = source.options.named_columns
    used, ids = find_roles(table.header, named, *_ROLES), columns_for("id", table.header, named)
    if "id" not in named and not _is_convokit(source):
        name, linked = _linked_column(table, named)
        if not ids or (linked and name not in ids):
            raise UserError(
                f"{source.path}: the column {used['parent'][0]} looks like a reply link, and it is not clear which "
                f"column holds the rows' ids. Name it, as in {advice(source, id=name if linked else 'NAME')}, "
                f"or read each row alone with {advice(source, parent='none')}."
            )
        used["id"] = [name] if linked else ids[:1]
    return mapped_columns(source, table, used, lambda _: None, asks=False)


def _root_of(name: str, parents: dict[str, str]) -> str:
    path: dict[str, None] = {}
    while name in parents and name not in path:
        path[name] = None
        name = parents[name]
    parents.update({step: name for step in path if step != name})
    return name


def _read(source: InputFile, options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    # In a file that does not name each row's conversation, the roots are found in memory.
    parents: dict[str, str] = {}
    waiting = []
    for number, row, columns in rows_with_columns(source, _table(source), partial(_columns, source), stats):
        with stats.record_at(source.path, number):
            name, parent = (_link(columns.cell(row, role), f"the {role}") for role in ("id", "parent"))
            parent = "" if parent == name else parent  # In Slack, a thread's first message names itself.
            text, thread = (cell_text(columns.cell(row, role), f"the {role}") for role in ("text", "conversation"))
            if not name or columns.used["text"][0] not in row:
                raise BadRecord("it lacks an id or a text")
            responds = may_respond(name_text(columns.cell(row, "speaker")), options) and is_right_turn(row, columns)
            if options.drop_deleted and (is_deleted(text) or row.get("deleted") is True):
                stats.drop("deleted")
                continue
            name, parent, thread = (key and stats.part + key for key in (name, parent, thread))  # Tabs may reuse ids.
            record = [name, parent or None, text, responds]
            if thread:
                yield thread, record
            else:
                stats.good_lines += 1  # It counts as read only at the end.
                waiting.append((name, record))
                parents.update({name: parent} if parent else {})
    for name, record in waiting:
        yield _root_of(name, parents), record


_reader = partial(Reader, read=_read, check=lambda source: _columns(source, _table(source)))
CONVOKIT_READER = _reader(
    _is_convokit, assemble=assemble_thread, unit="utterances", filters=(*_FILTERS, "drop_link_only")
)
READER = _reader(
    _recognises, assemble=partial(assemble_thread, is_markdown=False), unit="rows", general=True, filters=_FILTERS
)
