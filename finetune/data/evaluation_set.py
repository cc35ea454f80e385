"""Which candidates each example is ranked against. They follow from the file alone, so all models meet the same."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune.data.candidates import read_pool
from finetune.data.example_set import ExampleSet, TaskShape
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from polyenc_core.arrays import Ints
from polyenc_core.console import log
from polyenc_core.draws import below, derive, key_of, permutation
from polyenc_core.errors import UserError
from shards.text.files.splits import TEST

DEFAULT_CANDIDATE_COUNT = 20
_ROWS_SEED, _SHUFFLE_SEED, _WINDOW_SEED = 1, 2, 3


@dataclass(frozen=True)
class EvaluationSet:
    examples: ExampleSet
    candidate_count: int | None = None
    # Only so many of the examples, drawn with a fixed seed.
    limit: int | None = None
    # The `Ranks` that divide the examples between them, if there are any.
    ranks: Any = None

    @property
    def local_rows(self) -> Ints:
        return self.rows[self.ranks.rank :: self.ranks.size] if self.ranks else self.rows

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, given this rank's."""
        return list(self.ranks.gather(value)) if self.ranks else [value]

    @cached_property
    def rows(self) -> Ints:
        return np.sort(permutation(key_of(_ROWS_SEED), len(self.examples))[: self.limit])

    @cached_property
    def _shuffled(self) -> Ints:
        examples = self.examples
        source = examples.pool if len(examples.pool) else np.unique(examples.responses.values)
        return source[permutation(key_of(_SHUFFLE_SEED), len(source))]

    def _drawn(self, row: int, right: Ints) -> Ints:
        source = self._shuffled
        count = self.candidate_count or (
            len(source) + len(right) if len(self.examples.pool) else DEFAULT_CANDIDATE_COUNT
        )
        start = below(derive(key_of(_WINDOW_SEED), row), len(source))[0]
        window = source[(start + np.arange(min(count, len(source)))) % len(source)]
        wrong: Ints = window[~np.isin(window, right)]
        return wrong[: max(1, count - len(right))]

    def candidates(self, row: int) -> Ints:
        """The right answers come first. No metric depends on that, since ties are not broken by position."""
        right, listed = self.examples.responses[row], self.examples.negatives[row]
        wrong = listed if len(listed) and not len(self.examples.pool) else self._drawn(row, right)
        return np.concatenate([right, wrong]).astype(np.int64)

    @cached_property
    def is_lacking(self) -> NDArray[np.bool_]:
        """For each text, whether it is a right answer that `rank` could not find, since the pool lacks it.

        A pool that is only drawn from, or that lacks most right answers, is no index but a list of wrong answers.
        """
        examples, is_lacking = self.examples, np.zeros(len(self.examples.texts), bool)
        is_absent = ~np.isin(examples.responses.values, examples.pool)
        if not self.candidate_count and 2 * is_absent.sum() <= len(is_absent):
            is_lacking[examples.responses.values[is_absent]] = True
        return is_lacking

    @cached_property
    def all_candidates(self) -> Ints:
        used = np.zeros(len(self.examples.texts), bool)
        for row in self.rows:
            used[self.candidates(row)] = True
        return np.flatnonzero(used)

    def check(self, name: str) -> None:
        examples = self.examples
        if not examples.responses.lengths[self.rows].any():
            raise UserError(
                f"No example of {name} has a right answer, so there is nothing to measure. Check its labels."
            )
        if not len(examples.negatives.values) and len(np.union1d(self._shuffled, examples.responses.values)) < 2:
            raise UserError(
                f"{name} has only one distinct response, so there is nothing to rank it against. Add examples, "
                "or give --candidates."
            )
        right = examples.responses.take(self.rows).values
        if len(lacking := right[self.is_lacking[right]]):
            log(
                f"{len(lacking):,} of the {len(right):,} right answers of {name} are not among --candidates, and count "
                f"as missed, such as '{examples.text(lacking[0])[:60]}'."
            )
        elif len(examples.pool) and not np.isin(right, examples.pool).all():
            log(f"--candidates gives the wrong answers, and each example of {name} is ranked with its right ones.")


def _without_asked_questions(examples: ExampleSet, name: str, options: TaskOptions) -> ExampleSet:
    """A stored question would find itself. Real traffic repeats a few, so up to 1% stay."""
    alone = examples.contexts.values[examples.contexts.bounds[:-1][examples.contexts.lengths == 1]]
    stored = examples.stored_questions
    if (count := int(np.isin(alone, stored[:, 0]).sum())) <= len(examples) / 100:
        return examples
    log(
        f"{count:,} of the {len(examples):,} questions of {name} are in {options.candidates} too. They are taken out "
        "of its stored questions, so that they do not find themselves."
    )
    return replace(examples, stored_questions=stored[~np.isin(stored[:, 0], alone)])


def read_evaluation_set(name: str, options: TaskOptions, with_questions: bool = False) -> EvaluationSet:
    """`with_questions` keeps those of --candidates, if that is FAQ data."""
    pool, questions = read_pool(options, with_questions)
    examples = ExampleSet.of(read_examples(name, options, TEST), pool, questions)
    examples = _without_asked_questions(examples, name, options)
    # Twenty of a few answers would be an easier task than the real one.
    if not options.candidates and not options.candidate_count and TaskShape.of(examples).has_few_shared_answers:
        examples = replace(examples, pool=np.unique(examples.responses.values).astype(np.int64))
    return EvaluationSet(examples, options.candidate_count)
