"""FAQ data as candidates: an answer is found by its text, and by the questions that are stored with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from polyenc_core.errors import UserError
from shards.text.options import column_key

# What a user calls a candidate.
Id = str | int
# In place of the answer of an out-of-scope question.
NO_ANSWER = -1
# The named columns of a row.
Fields = Mapping[str, str]


class StoredQuestion(NamedTuple):
    text: str
    fields: Fields


class Candidate(str):
    """A text with the rest of its rows. It carries them itself, so they survive sorting, filtering and merging."""

    fields: Fields = {}  # noqa: RUF012  (It is replaced, never changed.)
    questions: Sequence[StoredQuestion] = ()
    # The questions without an answer. All the candidates of a file share one list.
    out_of_scope: Sequence[str] = ()


class CandidateDict(dict[Id, str]):
    def __setitem__(self, key: Id, text: str) -> None:
        """A reworded answer keeps its questions and fields."""
        if isinstance(before := self.get(key), Candidate) and type(text) is str:
            text = Candidate(text)
            vars(text).update(vars(before))
        super().__setitem__(key, text)


def out_of_scope_questions(texts: Iterable[str]) -> list[str]:
    lists = {id(text.out_of_scope): text.out_of_scope for text in texts if isinstance(text, Candidate)}
    return [question for questions in lists.values() for question in questions]


def field_names(given: str | Iterable[str]) -> list[str]:
    """
    >>> field_names("URL, Last update"), field_names("")
    (['url', 'last_update'], [])
    """
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, Iterable):
        raise UserError(f"fields must be a list of column names, and is a {type(given).__name__}.")
    return list(dict.fromkeys(filter(None, map(column_key, names))))
