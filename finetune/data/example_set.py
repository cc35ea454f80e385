"""A task's examples as arrays, in which each distinct text stands once and is named by its number."""

import dataclasses
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from finetune.data.examples import Example, are_questions
from finetune.data.faq import NO_ANSWER, Candidate
from finetune.ragged import Ragged, mapped
from polyenc_core.arrays import Ints

# So many can all be scored for every held-out example.
FEW_ANSWERS = 1000


class _Rows:
    def __init__(self, kind: str) -> None:
        self._values, self._lengths = array(kind), array("q")

    def add(self, values: bytes | list[int]) -> None:
        if isinstance(values, bytes):
            self._values.frombytes(values)
        else:
            self._values.extend(values)
        self._lengths.append(len(values))

    def finished(self) -> Ragged:
        return Ragged.of(np.asarray(self._values), np.asarray(self._lengths))


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()


@dataclass(frozen=True)
class ExampleSet:
    texts: Ragged  # UTF-8.
    contexts: Ragged
    responses: Ragged
    negatives: Ragged
    ids: Ragged  # UTF-8.
    dialogues: Ints  # [examples]: a hash of the dialogue's name.
    lines: Ints  # [examples]
    pool: Ints  # Candidates that all examples share.
    # [questions, 2]: a question that is stored with the pool, and its answer or NO_ANSWER.
    stored_questions: Ints

    @classmethod
    def of(
        cls, examples: Iterable[Example], pool: Sequence[str] = (), questions: Iterable[tuple[str, str | None]] = ()
    ) -> Self:
        texts, ids, contexts, responses, negatives = map(_Rows, "BBiii")
        dialogues, lines = array("q"), array("q")
        numbers: dict[bytes, int] = {}

        @lru_cache(maxsize=1024)
        def number(text: str) -> int:
            if (key := digest(text)) not in numbers:
                numbers[key] = len(numbers)
                texts.add(text.encode())
            return numbers[key]

        # A task file may give a document of the pool without its title.
        titled: dict[str, list[str]] = {}
        for text in pool:
            if isinstance(text, Candidate) and text.body:
                titled.setdefault(text.body, []).append(text)
        for example in examples:
            contexts.add(list(map(number, example.context)))
            right = (text for given in example.responses for text in titled.get(given, [given]))
            responses.add(list(map(number, dict.fromkeys(right))))
            negatives.add(list(map(number, example.negatives)))
            ids.add(example.id.encode(errors="replace"))
            dialogues.append(int.from_bytes(digest(example.dialogue)[:7]))
            lines.append(example.line)
        shared = np.unique(np.fromiter(map(number, pool), np.int64))
        pairs = [(number(text), NO_ANSWER if answer is None else number(answer)) for text, answer in questions]
        stored = np.unique(np.array(pairs, np.int64).reshape(-1, 2), axis=0)
        ragged = (rows.finished() for rows in (texts, contexts, responses, negatives, ids))
        return cls(*ragged, np.asarray(dialogues), np.asarray(lines), shared, stored)  # type: ignore[call-arg, arg-type]

    def __len__(self) -> int:
        return len(self.contexts)

    def text(self, number: int) -> str:
        return self.texts[number].tobytes().decode()

    def strings(self, numbers: Iterable[int]) -> list[str]:
        return [self.text(number) for number in numbers]

    @property
    def candidate_texts(self) -> Ints:
        return np.concatenate([self.responses.values, self.negatives.values, self.pool])

    def all_texts(self) -> Iterator[str]:
        return map(self.text, range(len(self.texts)))

    def example(self, row: int | np.integer[Any]) -> Example:
        context, responses, negatives = (
            self.strings(part[row]) for part in (self.contexts, self.responses, self.negatives)
        )
        return Example(
            context,
            responses,
            negatives,
            int(self.lines[row]),
            str(self.dialogues[row]),
            self.ids[row].tobytes().decode(),
        )

    def questions_and_answers(self) -> Iterator[tuple[str, str | None]]:
        """Each context with each of its answers, as an index stores them."""
        for example in map(self.example, range(len(self))):
            answers: Iterable[str | None] = [None] if example.is_out_of_scope else example.responses
            yield from ((" ".join(example.context), answer) for answer in answers)

    def as_questions(self) -> Self:
        """With the turns of each context joined into one, as an index stores a question."""
        if (self.contexts.lengths == 1).all():
            return self
        examples = map(self.example, range(len(self)))
        return self.of(dataclasses.replace(example, context=[" ".join(example.context)]) for example in examples)

    def equals(self, other: "ExampleSet") -> bool:
        parts = (
            (getattr(self, name), getattr(other, name)) for name in ("texts", "contexts", "responses", "negatives")
        )
        same = (np.array_equal(a.values, b.values) and np.array_equal(a.bounds, b.bounds) for a, b in parts)
        return all(same) and np.array_equal(self.pool, other.pool)

    def subset(self, rows: Ints) -> Self:
        """The texts stay, and keep their numbers."""
        ragged = {name: getattr(self, name).take(rows) for name in ("contexts", "responses", "negatives", "ids")}
        return dataclasses.replace(self, **ragged, dialogues=self.dialogues[rows], lines=self.lines[rows])

    @classmethod
    def open(cls, folder: Path) -> Self:
        parts = (
            Ragged.open(folder, part.name) if part.type is Ragged else mapped(folder / f"{part.name}.npy")
            for part in dataclasses.fields(cls)[:-1]
        )
        questions = folder / "stored_questions.npy"  # A cache of format version 1 may lack it.
        stored = np.load(questions) if questions.exists() else np.zeros((0, 2), np.int64)
        return cls(*parts, stored)  # type: ignore[call-arg, arg-type]


@dataclass(frozen=True)
class TaskShape:
    """What kind of task a file holds: FAQ data or dialogues, with few answers or many."""

    examples: int = 0
    # Distinct right answers.
    answers: int = 0
    has_one_turn: bool = False
    has_negatives: bool = False
    # Whether most examples have an answer that another has too.
    shares_answers: bool = False

    @classmethod
    def of(cls, examples: ExampleSet) -> Self:
        counts = np.unique(examples.responses.values, return_counts=True)[1]
        has_one_turn = are_questions(len(examples), int((examples.contexts.lengths > 1).sum()))
        has_negatives = len(examples.negatives.values)
        shares_answers = 2 * counts[counts > 1].sum() > counts.sum()
        return cls(len(examples), len(counts), has_one_turn, bool(has_negatives), bool(shares_answers))

    @property
    def is_faq(self) -> bool:
        return self.has_one_turn and not self.has_negatives

    @property
    def has_few_shared_answers(self) -> bool:
        return self.shares_answers and not self.has_negatives and self.answers <= FEW_ANSWERS
