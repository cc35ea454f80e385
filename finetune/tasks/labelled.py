"""Rows that label a response right or wrong: Ubuntu V1 and V2, Douban and E-commerce."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from finetune.tasks.examples import Example, TaskOptions, TaskReader, opening_of
from shards.text.inputs import InputFile
from shards.text.tables import Row, cell_text, missing_columns, open_table
from shards.text.tally import BadRecord, Tally

_LABELS = {"0": False, "0.0": False, "1": True, "1.0": True}
_TRUTH = "ground_truth_utterance"


class _Labelled(NamedTuple):
    line: int
    context: list[str]
    response: str
    is_right: bool


def _is_right(label: str) -> bool:
    if label.strip() not in _LABELS:
        raise BadRecord(f"the label is '{label[:20]}', not 0 or 1; --format pairs takes every row as right")
    return _LABELS[label.strip()]


def _groups(rows: Iterable[_Labelled]) -> Iterator[Example]:
    """Consecutive rows with one context are one example."""
    for context, run in itertools.groupby(rows, lambda row: row.context):
        group = list(run)
        right, wrong = ([row.response for row in group if row.is_right == wanted] for wanted in (True, False))
        yield Example(context, right, wrong, group[0].line, opening_of(context + right))


def _recognises_tsv(source: InputFile) -> bool:
    lines = [line for line in source.head_lines if line.strip()][:50]
    return sum(bool(re.match(r"[01](\.0)?\t.*\t", line)) for line in lines) >= max(1, 0.8 * len(lines))


def _tsv_rows(source: InputFile, tally: Tally) -> Iterator[_Labelled]:
    for line, content in source.lines(tally):
        if content.strip():
            label, *texts = content.rstrip("\n").split("\t")
            with tally.record_at(source.path, line):
                if len(texts) < 2:
                    raise BadRecord("a label, a context and a response are needed, with tabs between them")
                yield _Labelled(line, texts[:-1], texts[-1], _is_right(label))


def _is_ubuntu(header: list[str]) -> bool:
    labelled = "label" in header and ("utterance" in header or "response" in header)
    return "context" in header and (_TRUTH in header or labelled)


def _turns(row: Row, column: str) -> list[str]:
    turns = cell_text(row.get(column), column).replace("__eou__", " ").split("__eot__")
    return [turn for turn in turns if turn.strip()]


def _ubuntu_rows(rows: Iterable[tuple[int, Row]], source: InputFile, tally: Tally) -> Iterator[_Labelled]:
    for line, row in rows:
        with tally.record_at(source.path, line):
            response = " ".join(_turns(row, "utterance" if "utterance" in row else "response"))
            yield _Labelled(line, _turns(row, "context"), response, _is_right(cell_text(row.get("label"), "label")))


def _read_ubuntu(source: InputFile, _: TaskOptions, tally: Tally) -> Iterator[Example]:
    if (table := open_table(source, _is_ubuntu)) is None:
        raise missing_columns(source, "Context with Utterance and Label", "context=NAME,response=NAME --format pairs")
    if _TRUTH not in table.header:
        yield from _groups(_ubuntu_rows(table.rows(tally), source, tally))
        return
    columns = [_TRUTH, *(name for name in table.header if name.startswith("distractor"))]
    for line, row in table.rows(tally):
        with tally.record_at(source.path, line):
            context, (right, *wrong) = _turns(row, "context"), (" ".join(_turns(row, name)) for name in columns)
            yield Example(context, [right], wrong, line, opening_of([*context, right]))


TSV_READER = TaskReader(_recognises_tsv, lambda source, _, tally: _groups(_tsv_rows(source, tally)))
UBUNTU_READER = TaskReader(
    lambda source: open_table(source, _is_ubuntu) is not None, _read_ubuntu, has_random_negatives=True
)
