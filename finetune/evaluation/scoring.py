"""Scores for a task's examples, each against its candidates, which a pool's stored questions may help to find."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.faq import NO_ANSWER
from finetune.model.head_config import Calibration
from finetune.model.towers import PAIRS_AT_ONCE
from finetune.ragged import Ragged
from finetune.search.confidence import Floats, TopScores, confidences
from finetune.search.lexical import Query
from finetune.search.scoring import Scorer, pooled_scores
from finetune.search.terms import Bags
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from polyenc_core.storage import replacing

SEEN_ALL_ROWS = (
    "The model has trained on all rows. These metrics are from before the held-out ones joined, and without them "
    "among the stored questions."
)
_CONTEXTS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**22
# So large that a log-sum-exp is its highest term.
_ONLY_THE_NEAREST = 1e9


class Scores(NamedTuple):
    """Of one example. The right candidates come first."""

    row: int
    candidates: Ints
    scores: Floats
    out_of_scope: float = -math.inf

    def confidence(self, calibration: Calibration) -> float:
        """Of its first result."""
        return float(confidences(calibration, TopScores.of(self.scores, self.out_of_scope))[0])


# Gives the scores of this rank's examples.
TaskScorer = Callable[[EvaluationSet], Iterator[Scores]]


def _blocks(task: EvaluationSet, enough: int) -> Iterator[tuple[dict[int, Ints], Ragged]]:
    """This rank's examples with their candidates, and their contexts. A block ends once it has `enough` candidates."""
    block, count, rows = {}, 0, task.local_rows.tolist()
    for row in rows:
        block[row] = task.candidates(row)
        count += len(block[row])
        if count >= enough or len(block) == _CONTEXTS_AT_ONCE or row == rows[-1]:
            yield block, task.examples.contexts.take(np.array(list(block)))
            block, count = {}, 0


@dataclass(frozen=True)
class _WithQuestions(EvaluationSet):
    def candidates(self, row: int) -> Ints:
        return np.concatenate([super().candidates(row), self.examples.stored_questions[:, 0]])


def _with_questions(scorer: TaskScorer, task: EvaluationSet, logit_scale: float, by_text: bool) -> Iterator[Scores]:
    answers = task.examples.stored_questions[:, 1]
    for row, texts, scores, _ in scorer(_WithQuestions(task.examples, task.candidate_count, task.limit, task.ranks)):
        count = len(texts) - len(answers)
        # The questions of answers that this example does not meet form a further group.
        group_of = np.full(len(task.examples.texts), count)
        group_of[texts[:count]] = np.arange(count)
        groups = np.concatenate([np.arange(count), np.where(answers == NO_ANSWER, NO_ANSWER, group_of[answers])])
        if not by_text:
            scores = np.concatenate([np.full(count, scores.min() - 1), scores[count:]])
        pooled = pooled_scores(scores, groups, count + 1, logit_scale)
        yield Scores(row, texts[:count], pooled[:count], float(pooled[-1]))


class ModelScorer:
    """Scores this rank's examples as `rank` would. Later tasks reuse the vectors of the first one's candidates."""

    def __init__(self, stored: StoredModel, batch_tokens: int | None = None) -> None:
        self.stored, self._batch_tokens = stored, batch_tokens
        self.first: Scorer | None = None

    def of_texts(self, task: EvaluationSet) -> Iterator[Scores]:
        """The neural part, without stored questions."""
        examples, candidates = task.examples, task.all_candidates
        whole = np.intersect1d(candidates, examples.candidate_texts)
        scorer = Scorer(
            self.stored, examples.all_texts(), candidates, whole, self._batch_tokens, task.ranks, self.first
        )
        self.first = self.first or scorer
        for block, contexts in _blocks(
            task, PAIRS_AT_ONCE if self.stored.model.config.head.reads_pairs else _SCORES_AT_ONCE
        ):
            yield from map(Scores, block, block.values(), scorer(contexts, list(block.values())))

    def questions(self, task: EvaluationSet) -> Ints:
        """[questions, 2]: those that the model matches, each with its answer."""
        return task.examples.stored_questions[: None if self.stored.answers.matches_questions else 0]

    def neural(self, task: EvaluationSet) -> Iterator[Scores]:
        if len(self.questions(task)):
            return _with_questions(self.of_texts, task, self.stored.answers.logit_scale, by_text=True)
        return self.of_texts(task)

    def bags(self, task: EvaluationSet) -> Bags:
        """As an index has them: for each of `all_candidates` with its questions, and last for those out of scope."""
        rows: dict[int, list[int]] = {text: [text] for text in task.all_candidates.tolist()} | {NO_ANSWER: []}
        for question, answer in self.questions(task).tolist():
            rows.get(answer, []).append(question)
        return Bags.of(" ".join(task.examples.strings(texts)) for texts in rows.values())

    def with_lexical(self, neural: Iterable[Scores], task: EvaluationSet) -> Iterator[Scores]:
        if (lexicon := self.stored.answers.lexicon) is None:
            yield from neural
            return
        bags, examples = self.bags(task), task.examples
        for row, candidates, scores, out_of_scope in neural:
            query = Query.of(lexicon, examples.strings(examples.contexts[row]))
            added = query.scores(bags, np.append(task.all_candidates.searchsorted(candidates), NO_ANSWER))
            yield Scores(row, candidates, scores + added[:-1], out_of_scope + added[-1])

    def __call__(self, task: EvaluationSet) -> Iterator[Scores]:
        return self.with_lexical(self.neural(task), task)


def nearest_question_scores(scorer: TaskScorer, task: EvaluationSet) -> Iterator[Scores]:
    """An answer has the score of its best stored question."""
    return _with_questions(scorer, task, _ONLY_THE_NEAREST, by_text=False)


def save_scores(scored: Iterable[Scores], path: Path) -> None:
    examples = sorted(scored, key=lambda example: example.row)
    rows, _, scores, out_of_scope = zip(*examples, strict=True)
    with replacing(path) as tmp_path, tmp_path.open("wb") as file:
        np.savez(file, rows=rows, scores=np.concatenate(scores), out_of_scope=out_of_scope)


def saved_scores(path: Path, task: EvaluationSet) -> Iterator[Scores]:
    """Of this rank's examples. `task` is the one that they were saved for."""
    try:
        with np.load(path) as saved:
            scores = Ragged.of(saved["scores"], [len(task.candidates(row)) for row in task.rows])
            out_of_scope, fits = saved["out_of_scope"], np.array_equal(saved["rows"], task.rows)
    except Exception:  # zipfile and numpy have many kinds.
        fits = False
    if not fits or scores.bounds[-1] != len(scores.values):
        raise UserError(f"{path} is missing or damaged. Evaluate the model on a task file, with --data.")
    for row, number in zip(task.local_rows.tolist(), task.rows.searchsorted(task.local_rows), strict=True):
        yield Scores(row, task.candidates(row), scores[number], float(out_of_scope[number]))
