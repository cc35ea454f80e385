"""FAQ data as candidates: an answer is found by its text, and by the questions that are stored with it."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from polyenc_core.errors import UserError
from shards.text.options import column_key, composed, valid_unicode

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
    # Of further rows with the same id and text, such as another tenant's.
    other_fields: Sequence[Fields] = ()
    # The text without the title that it starts with, if it has one.
    body: str | None = None
    questions: Sequence[StoredQuestion] = ()
    # The questions without an answer. All the candidates of a file share one list.
    out_of_scope: Sequence[StoredQuestion] = ()


class CandidateDict(dict[Id, str]):
    def __setitem__(self, key: Id, text: str) -> None:
        """A reworded answer keeps its questions and fields."""
        if isinstance(before := self.get(key), Candidate) and type(text) is str:
            text = Candidate(text)
            vars(text).update(vars(before))
        super().__setitem__(key, text)


def out_of_scope_questions(texts: Iterable[str]) -> list[StoredQuestion]:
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


def conditions(given: object) -> dict[str, frozenset[str]]:
    """`where`, as each field's values.

    >>> conditions({"Tenant": 7, "lang": ["en"]})
    {'tenant': frozenset({'7'}), 'lang': frozenset({'en'})}
    """
    usage = 'where takes a text, or a list of texts, for each field, as in {"tenant": "acme"}.'
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UserError(usage)
    found: dict[str, frozenset[str]] = {}
    for name, wanted in given.items():
        values = wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
        if not all(isinstance(value, str | Integral) and not isinstance(value, bool) for value in values):
            raise UserError(usage)
        texts = frozenset(composed(valid_unicode(str(value)).strip()) for value in values)
        found[column_key(name)] = texts & found.get(column_key(name), texts)
    return found
