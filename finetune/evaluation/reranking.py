"""`evaluate --rerank`: the order that `rank --rerank` would give."""

from collections.abc import Iterator

import numpy as np

from finetune.data.evaluation_set import EvaluationSet
from finetune.evaluation.scoring import ModelScorer, Scores
from finetune.search.searching import best_passage, queries_of, reranked_scores
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints


def _matched(first: ModelScorer, task: EvaluationSet, row: int, candidates: Ints) -> Iterator[list[str]]:
    """For each candidate its best passage, and its nearest stored question."""
    scorer, examples, (questions, answers) = first.first, task.examples, first.questions(task).T
    assert scorer
    parts = [(scorer.passages[text], questions[answers == text]) for text in candidates]
    rows = np.concatenate([rows for part in parts for rows in part])
    scores = np.zeros(len(scorer.texts))
    if len(rows) > len(candidates):
        (scores[rows],) = scorer.of_passages(examples.contexts.take(np.array([row])), [rows])
    query = next(iter(queries_of(first.stored, [examples.strings(examples.contexts[row])])), None)
    for passages, asked in parts:
        texts = [scorer.texts[passage] for passage in passages]
        nearest = asked[(-scores[asked]).argsort(kind="stable")[:1]]
        yield [
            best_passage(first.stored, texts, scores[passages], query) if texts[1:] else texts[0],
            *examples.strings(nearest),
        ]


def reranked(example: Scores, first: ModelScorer, second: StoredModel, task: EvaluationSet, top: int) -> Scores:
    """The best `top` get the scores of `second`. The others follow, in their order."""
    row, candidates, scores, _ = example
    # Of tied candidates the wrong ones go first, so that the cut never flatters.
    best = np.lexsort((-np.arange(len(scores)), -np.where(task.is_lacking[candidates], -np.inf, scores)))[:top]
    context = task.examples.strings(task.examples.contexts[row])
    (new,) = reranked_scores(second, [context], [list(_matched(first, task, row, candidates[best]))])
    # So far below that they take none of the confidence.
    ordered = scores.astype(float) - scores.max() + new.min() - 1e4
    ordered[best] = new
    return Scores(row, candidates, ordered)
