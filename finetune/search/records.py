"""An index without its vectors: each text, the ids and fields that it stands for, and its answer."""

from collections.abc import Iterable, Mapping, Sequence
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


class Record(NamedTuple):
    text: str
    # Of each id that has this text, or this question. An out-of-scope question has none.
    fields_by_id: dict[Id, Fields]

    def to_bytes(self) -> bytes:
        """[id, text, fields, [id, fields], ...], less an empty end."""
        (first, fields), *others = self.fields_by_id.items() or [(None, {})]
        return orjson.dumps([first, self.text, fields, *others] if fields or others else [first, self.text])

    @classmethod
    def parse(cls, content: bytes) -> Self:
        first, text, *rest = orjson.loads(content)
        fields, *others = rest or [{}]
        return cls(str(text), {} if first is None else {first: fields, **dict(others)})


def _joined(records: Iterable[Record]) -> Ragged:
    rows = [record.to_bytes() for record in records]
    return Ragged.of(np.frombuffer(b"".join(rows), np.uint8), list(map(len, rows)))


@dataclass(frozen=True)
class Records:
    """A row for each vector: the distinct candidates, and then the stored questions."""

    rows: Ragged
    # For each row, the row of its answer: itself for a candidate, or NO_ANSWER.
    answers: Ints
    # Each stored field, and whether it was named when the index was made. Format version 2 stored every column.
    fields: dict[str, bool]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def candidate_count(self) -> int:
        return int((self.answers == np.arange(len(self))).sum())

    @property
    def has_questions(self) -> bool:
        return self.candidate_count < len(self)

    @classmethod
    def blank(cls, count: int) -> Self:
        """For an index that is only asked for rows."""
        return cls(_joined(Record("", {row: {}}) for row in range(count)), np.arange(count), {})

    @classmethod
    def of(cls, candidates: Mapping[Id, str], with_questions: bool) -> Self:
        """Ids with the same text share its row, so that they are no rivals for its confidence."""
        distinct: dict[str, tuple[int, Record]] = {}
        questions: dict[tuple[str, int], Record] = {}
        for name, text in candidates.items():
            row, record = distinct.setdefault(clean_text(text), (len(distinct), Record(valid_unicode(str(text)), {})))
            carried = text if isinstance(text, Candidate) else Candidate()
            record.fields_by_id[name] = carried.fields
            for question, fields in carried.questions if with_questions else ():
                stored = questions.setdefault((clean_text(question), row), Record(question, {}))
                stored.fields_by_id.setdefault(name, fields)
        for question in out_of_scope_questions(candidates.values()) if with_questions else ():
            questions.setdefault((clean_text(question), NO_ANSWER), Record(question, {}))
        records = [*(record for _, record in distinct.values()), *questions.values()]
        answers = np.array([*range(len(distinct)), *(answer for _, answer in questions)], np.int64)
        names = {name: True for record in records for fields in record.fields_by_id.values() for name in fields}
        return cls(_joined(records), answers, names)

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
            records = cls(rows, mapped_as(folder / _ANSWERS_FILE, np.int64, len(rows)), dict(description["fields"]))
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
            records.append(Record(text, {} if answers[row] == NO_ANSWER else {item(answers[row])[0]: fields}))
        return cls(_joined(records), answers, names)

    def texts(self) -> list[str]:
        return [Record.parse(self.rows[row].tobytes()).text for row in range(len(self))]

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
