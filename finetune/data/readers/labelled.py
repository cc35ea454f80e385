"""Rows that label a response right or wrong: Ubuntu V1 and V2, Douban and E-commerce."""

import itertools
from collections.abc import Iterable, Iterator

from finetune.data.examples import Example, TaskOptions, TaskReader, opening_of
from shards.readers.dialogue_lines import Labelled, is_labelled_tsv, labelled_lines
from shards.text.columns.labels import label_parser
from shards.text.columns.missing import missing_columns
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ColumnMapping, ReadStats
from shards.text.tables.table import Row, Table, cell_text, open_table

_TRUTH = "ground_truth_utterance"


def _groups(rows: Iterable[Labelled]) -> Iterator[Example]:
    """Consecutive rows with one context are one example."""
    for context, run in itertools.groupby(rows, lambda row: row.context):
        group = list(run)
        right, wrong = ([row.response for row in group if row.is_right == wanted] for wanted in (True, False))
        yield Example(context, right, wrong, group[0].line, opening_of(context + right))


def _has_ubuntu_columns(table: Table) -> bool:
    header = table.header
    return "context" in header and (
        _TRUTH in header or ("label" in header and bool({"utterance", "response"} & {*header}))
    )


def _is_ubuntu(source: InputFile) -> bool:
    """A user's own table may have the same headers, and its negatives were not drawn at random."""
    table = None if "label" in source.options.named_columns else open_table(source, _has_ubuntu_columns)
    return table is not None and (
        _TRUTH in table.header or any("__eo" in str(row.get("context")) for row in table.head)
    )


def _turns(row: Row, column: str) -> list[str]:
    turns = cell_text(row.get(column), column).replace("__eou__", " ").split("__eot__")
    return [turn for turn in turns if turn.strip()]


def _ubuntu_rows(table: Table, response: str, source: InputFile, stats: ReadStats) -> Iterator[Labelled]:
    is_right = label_parser("label")
    for line, row in table.rows(stats):
        with stats.record_at(source.path, line):
            yield Labelled(line, _turns(row, "context"), " ".join(_turns(row, response)), is_right(row.get("label")))


def _read_ubuntu(source: InputFile, _: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    if (table := open_table(source, _has_ubuntu_columns)) is None:
        needed = "Context with Utterance and Label"
        raise missing_columns(source, needed, "context", "response", "label", otherwise=" Leave out --format.")
    if _TRUTH not in table.header:
        response = "utterance" if "utterance" in table.header else "response"
        used = {"context": ["context"], "response": [response], "label": ["label"]}
        stats.mappings[source.path] = ColumnMapping(table.header, used, note=table.note)
        yield from _groups(_ubuntu_rows(table, response, source, stats))
        return
    columns = [_TRUTH, *(name for name in table.header if name.startswith("distractor"))]
    used = {"context": ["context"], "response": columns[:1], "negatives": columns[1:]}
    stats.mappings[source.path] = ColumnMapping(table.header, used, note=table.note)
    for line, row in table.rows(stats):
        with stats.record_at(source.path, line):
            context, (right, *wrong) = _turns(row, "context"), (" ".join(_turns(row, name)) for name in columns)
            yield Example(context, [right], wrong, line, opening_of([*context, right]))


TSV_READER = TaskReader(is_labelled_tsv, lambda source, _, stats: _groups(labelled_lines(source, stats)))
UBUNTU_READER = TaskReader(_is_ubuntu, _read_ubuntu, has_random_negatives=True)
