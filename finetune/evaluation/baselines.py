"""What a model must beat: the strongest methods that need no training."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from finetune.data.evaluation_set import EvaluationSet
from finetune.evaluation.report import collect, mean_metrics
from finetune.evaluation.scoring import Scores, TaskScorer, nearest_question_scores
from finetune.search.terms import words_of
from polyenc_core.storage import Json

_EXAMPLES_TO_CHOOSE_BY = 1000


@dataclass(frozen=True)
class Bm25:
    """Word statistics come from all of the task's candidates."""

    last_turn: bool = False
    # Leaves out English stop words, and counts each word of the query once.
    keywords: bool = False

    def __str__(self) -> str:
        return f"{'keywords' if self.keywords else 'all words'} of the {'last turn' if self.last_turn else 'context'}"

    def __call__(self, task: EvaluationSet) -> Iterator[Scores]:
        import bm25s

        stop_words = frozenset(bm25s.stopwords.STOPWORDS_EN_PLUS if self.keywords else ())

        def words(texts: Iterable[str]) -> list[str]:
            return [word for word in words_of(" ".join(texts)) if word not in stop_words]

        examples, texts = task.examples, task.all_candidates
        index = bm25s.BM25()
        index.index([words([examples.text(text)]) or ["_"] for text in texts], show_progress=False)
        for row in task.local_rows:
            candidates, turns = task.candidates(row), examples.contexts[row][-1 if self.last_turn else 0 :]
            query = [word for word in words(examples.strings(turns)) if word in index.vocab_dict]
            query = list(dict.fromkeys(query)) if self.keywords else query
            scores = index.get_scores(query)[texts.searchsorted(candidates)] if query else np.zeros(len(candidates))
            yield Scores(row, candidates, scores)


def _metrics(scorer: TaskScorer, task: EvaluationSet, by_questions: bool = False) -> Json:
    scored = nearest_question_scores(scorer, task) if by_questions else scorer(task)
    return mean_metrics(collect(scored, task), task)


def best_bm25(task: EvaluationSet, by_questions: bool = False) -> Json:
    """The variant is chosen on the task itself, which favours the baseline."""
    has_turns = bool((task.examples.contexts.lengths > 1).any())
    variants = [Bm25(last, keywords) for last in (False, True)[: 1 + has_turns] for keywords in (False, True)]
    sample = task if len(task.rows) <= _EXAMPLES_TO_CHOOSE_BY else replace(task, limit=_EXAMPLES_TO_CHOOSE_BY)
    if not task.examples.responses.lengths[sample.rows].any():
        sample = task
    found = {variant: _metrics(variant, sample, by_questions) for variant in variants}
    best = max(variants, key=lambda variant: found[variant]["recall@1"])
    return {**(found[best] if sample is task else _metrics(best, task, by_questions)), "variant": str(best)}


def _one_answer_scores(answer: int, task: EvaluationSet) -> Iterator[Scores]:
    for row in task.local_rows:
        candidates = task.candidates(row)
        yield Scores(row, candidates, (candidates == answer).astype(float))


def baseline_metrics(task: EvaluationSet) -> Json:
    answers, counts = np.unique(task.examples.responses.take(task.rows).values, return_counts=True)
    baselines = {"bm25": best_bm25(task)}
    if len(task.examples.stored_questions):
        baselines["nearest_question"] = best_bm25(task, by_questions=True)
    if counts.max() > 1:
        baselines["most_frequent"] = _metrics(partial(_one_answer_scores, answers[counts.argmax()]), task)
    chance = _metrics(partial(_one_answer_scores, -1), task)
    return {**baselines, "chance": {key: value for key, value in chance.items() if key != "intervals"}}
