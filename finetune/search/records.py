"""An index without its vectors: each text, the ids and fields that it stands for, and its answer."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import orjson

from finetune.data.faq import NO_ANSWER, Candidate, Fields, Id, out_of_scope_questions
from finetune.ragged import Ragged, mapped_as
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from shards.text.options import clean_text, valid_unicode

_ANSWERS_FILE = "answers.npy"


# For each field, the values of which a row must have one.
Where = Mapping[str, frozenset[str]]


class UnknownField(UserError):
    """The mistake of a request, and not of the index."""


class Record(NamedTuple):
    text: str
    # The id and the fields of each row that has this text. A passage has none, and an out-of-scope question no id.
    entries: list[tuple[Id, Fields]]

    def to_bytes(self) -> bytes:
        """[id, text, fields, [id, fields], ...], less an empty end."""
        if not self.entries:
            return orjson.dumps([None, self.text])
        (first, fields), *others = self.entries
        return orjson.dumps([first, self.text, fields, *others] if fields or others else [first, self.text])

    @classmethod
    def parse(cls, content: bytes) -> Self:
        first, text, *rest = orjson.loads(content)
        fields, *others = rest or [{}]
        return cls(str(text), [] if first is None else [(first, fields), *map(tuple, others)])

    def where(self, wanted: Where) -> "Record":
        fits = (all(fields.get(name) in values for name, values in wanted.items()) for _, fields in self.entries)
        return Record(self.text, list(itertools.compress(self.entries, fits)))


def _joined(records: Iterable[Record]) -> Ragged:
    rows = [record.to_bytes() for record in records]
    return Ragged.of(np.frombuffer(b"".join(rows), np.uint8), list(map(len, rows)))


@dataclass(frozen=True)
class Records:
    """A row for each vector: the distinct candidates, their passages after the first, and the stored questions."""

    rows: Ragged
    # For each row, the row of its answer: itself for a candidate, or NO_ANSWER.
    answers: Ints
    # Each stored field, and whether it was named when the index was made. Format version 2 stored every column.
    fields: dict[str, bool]
    passages: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return Record.parse(self.rows[row].tobytes())

    @cached_property
    def candidate_count(self) -> int:
        return int((self.answers == np.arange(len(self))).sum())

    @property
    def first_question(self) -> int:
        return self.candidate_count + self.passages

    @property
    def has_questions(self) -> bool:
        return self.first_question < len(self)

    @cached_property
    def by_answer(self) -> Ragged:
        """The rows of each candidate, and last those of the out-of-scope questions."""
        groups = self.answers % (self.candidate_count + 1)
        return Ragged.of(groups.argsort(kind="stable"), np.bincount(groups, minlength=self.candidate_count + 1))

    def passages_of(self, candidate: int) -> Ints:
        rows = self.by_answer[candidate]
        return rows[rows < self.first_question]

    @classmethod
    def of(
        cls,
        candidates: Mapping[Id, str],
        with_questions: bool,
        split: Callable[[list[str]], list[list[str]]] = lambda _: [],
    ) -> Self:
        """Ids with the same text share its row, so that they are no rivals for its confidence."""
        distinct: dict[str, tuple[int, Record]] = {}
        questions: dict[tuple[str, int], Record] = {}
        for name, text in candidates.items():
            row, record = distinct.setdefault(clean_text(text), (len(distinct), Record(valid_unicode(str(text)), [])))
            carried = text if isinstance(text, Candidate) else Candidate()
            record.entries.extend((name, fields) for fields in (carried.fields, *carried.other_fields))
            for question, fields in carried.questions if with_questions else ():
                stored = questions.setdefault((clean_text(question), row), Record(question, []))
                if (name, fields) not in stored.entries:
                    stored.entries.append((name, fields))
        for question, fields in out_of_scope_questions(candidates.values()) if with_questions else ():
            stored = questions.setdefault((clean_text(question), NO_ANSWER), Record(question, []))
            stored.entries.extend([(NO_ANSWER, fields)] * bool(fields and (NO_ANSWER, fields) not in stored.entries))
        passages = [(row, Record(text, [])) for row, texts in enumerate(split(list(distinct))) for text in texts[1:]]
        answers, records = zip(
            *distinct.values(), *passages, *((row, record) for (_, row), record in questions.items()), strict=True
        )
        names = {name: True for record in records for _, fields in record.entries for name in fields}
        return cls(_joined(records), np.array(answers, np.int64), names, len(passages))

    def save(self, folder: Path) -> None:
        self.rows.save(folder, "records")
        np.save(folder / _ANSWERS_FILE, self.answers)

    @classmethod
    def open(cls, folder: Path, description: Json) -> Self:
        """Raises ValueError if they are damaged."""
        if not len(rows := Ragged.open(folder, "records")):
            raise ValueError("it has no texts")
        if description["format_version"] < 3:
            records = cls._upgraded(rows)
        else:
            answers = mapped_as(folder / _ANSWERS_FILE, np.int64, len(rows))
            records = cls(rows, answers, dict(description["fields"]), int(description.get("passages", 0)))
        if not NO_ANSWER <= records.answers.min() <= records.answers.max() < records.candidate_count:
            raise ValueError("a question has no answer")
        return records

    @classmethod
    def _upgraded(cls, rows: Ragged) -> Self:
        """Before version 3, a question had [number, row of its answer, JSON of its fields] in place of an id."""

        def item(row: int) -> Any:
            return orjson.loads(rows[row].tobytes())

        answers, names, records = np.arange(len(rows)), dict[str, bool](), []
        if not isinstance(item(len(rows) - 1)[0], list):
            return cls(rows, answers, names)
        for row, (name, text) in enumerate(map(item, range(len(rows)))):
            fields = {}
            if isinstance(name, list):
                answers[row], fields = name[1], orjson.loads(name[2])
                names |= dict.fromkeys(fields, False)
            records.append(Record(text, [] if answers[row] == NO_ANSWER else [(item(answers[row])[0], fields)]))
        return cls(_joined(records), answers, names)

    def texts(self) -> list[str]:
        return [self[row].text for row in range(len(self))]

    def documents(self) -> Iterator[str]:
        """What the lexical score reads: each candidate with its questions, and last the out-of-scope questions."""
        for rows in map(self.by_answer.__getitem__, range(len(self.by_answer))):
            is_passage = (rows >= self.candidate_count) & (rows < self.first_question)
            yield " ".join(self[row].text for row in rows[~is_passage])

    @cached_property
    def _rows_by_value(self) -> dict[tuple[str, str], list[int]]:
        rows = defaultdict(list)
        for row in np.flatnonzero(self.answers != NO_ANSWER).tolist():
            for item in {item for _, fields in self[row].entries for item in fields.items()}:
                rows[item].append(row)
        return dict(rows)

    def where(self, wanted: Where) -> tuple["Records", Ints]:
        """What the rows with these fields would give alone, and where its rows stand here."""
        by_field = (
            {row for value in values for row in self._rows_by_value.get((name, value), ())}
            for name, values in wanted.items()
        )
        kept = {
            row: record for row in sorted(set.intersection(*by_field)) if (record := self[row].where(wanted)).entries
        }
        entries: dict[int, list[tuple[Id, Fields]]] = {}
        for row, record in kept.items():
            entries.setdefault(int(self.answers[row]), []).extend(record.entries)
        kept |= {row: Record(self[row].text, found) for row, found in entries.items()}
        candidates = np.array(sorted(entries), np.int64)
        related = self.by_answer.take(candidates).values
        passages = related[(related >= self.candidate_count) & (related < self.first_question)]
        # An out-of-scope question with a blank field is that for everyone.
        or_blank = {name: values | {""} for name, values in wanted.items()}
        unanswered = ((row, self[row]) for row in self.by_answer[self.candidate_count].tolist())
        kept |= {row: record for row, record in unanswered if not record.entries or record.where(or_blank).entries}
        rows = np.sort(np.concatenate([np.array(list(kept), np.int64), passages]))
        answers = np.where(self.answers[rows] == NO_ANSWER, NO_ANSWER, candidates.searchsorted(self.answers[rows]))
        records = _joined(kept.get(row) or self[row] for row in rows.tolist())
        return Records(records, answers, self.fields, len(passages)), rows

    def equals(self, other: "Records") -> bool:
        same_rows = np.array_equal(self.rows.values, other.rows.values)
        return same_rows and np.array_equal(self.answers, other.answers) and self.fields == other.fields

    def returned_fields(self, names: Sequence[str] | None) -> Sequence[str]:
        if names is None:
            return [name for name, is_named in self.fields.items() if is_named]
        if missing := [name for name in names if name not in self.fields]:
            raise UserError(
                f"The index has no field '{missing[0]}'; it has {', '.join(self.fields) or 'none'}. "
                f"Index the candidates again with --fields {','.join(names)}."
            )
        return names

    def check_filter(self, wanted: Where, returned: Sequence[str]) -> None:
        """A filter on a column that nobody named would tell a client what is in it."""
        named = dict.fromkeys([*self.returned_fields(None), *returned])
        if missing := [name for name in wanted if name not in named]:
            raise UnknownField(
                f"The index has no field '{missing[0][:100]}' to filter by; it has {', '.join(named) or 'none'}. "
                "Name that column in --fields when the candidates are indexed."
            )
