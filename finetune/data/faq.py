"""FAQ data as candidates: an answer is found by its text, and by the questions that are stored with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.model.texts import Id
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from shards.text.options import column_key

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


def pooled_scores(scores: NDArray[Any], groups: Ints, count: int, logit_scale: float) -> NDArray[np.float64]:
    """The log-sum-exp of each of `count` groups of scores, and last that of the group NO_ANSWER.

    >>> pooled_scores(np.array([1.0, 1.0, 3.0]), np.array([0, 0, 1]), 2, 1.0).round(2)
    array([1.69, 3.  , -inf])
    """
    logits, groups = logit_scale * scores.astype(float), np.where(groups == NO_ANSWER, count, groups)
    highest = np.full(count + 1, -np.inf)
    np.maximum.at(highest, groups, logits)
    sums = np.bincount(groups, np.exp(logits - highest[groups]), count + 1)
    return np.asarray((highest + np.log(sums.clip(min=1))) / logit_scale)
