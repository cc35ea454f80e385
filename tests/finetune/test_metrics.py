import itertools

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import (
    average_precision_score,
    label_ranking_average_precision_score,
    ndcg_score,
    top_k_accuracy_score,
)

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.evaluation.metrics import CUTOFFS, Outcome, example_metrics, summarize, thresholds
from finetune.evaluation.report import collect
from finetune.evaluation.scoring import Scores


def test_one_right_answer_agrees_with_scikit_learn():
    scores = np.random.default_rng(0).normal(size=(200, 20)) + np.eye(20)[0]
    found = summarize([Outcome.of(row, 1) for row in scores], np.arange(200))
    for k in (1, 2, 5, 10):
        assert found[f"recall@{k}"] == pytest.approx(top_k_accuracy_score([0] * 200, scores, k=k, labels=range(20)))
    assert found["mrr"] == pytest.approx(label_ranking_average_precision_score(np.eye(20)[[0] * 200], scores))
    wilson = binomtest(round(200 * found["recall@1"]), 200).proportion_ci(method="wilson")
    assert found["intervals"]["recall@1"] == pytest.approx(wilson, abs=1e-3)
    assert "recall@50" not in found


def test_ties_give_the_mean_over_every_order():
    rng = np.random.default_rng(1)
    for _ in range(12):
        scores, answers = rng.integers(0, 3, 5).astype(float), int(rng.integers(1, 4))
        right, table = np.arange(5) < answers, []
        for nudge in itertools.permutations(range(5)):
            untied = scores + np.array(nudge) / 10
            ranked = right[np.argsort(-untied)]
            table.append(
                [
                    *(ranked[:k].sum() / answers for k in CUTOFFS),
                    1 / (ranked.argmax() + 1),
                    average_precision_score(right, untied),
                    ndcg_score([right], [untied], k=10),
                ]
            )
        assert example_metrics(scores, answers) == pytest.approx(np.mean(table, 0))


def test_ndcg_stops_at_ten_and_counts_the_answers_that_the_pool_lacks():
    scores = np.random.default_rng(0).normal(size=30)
    expected = ndcg_score([np.arange(32) < 7], [[-9, -9, *scores]], k=10)
    assert Outcome.of(scores, 7, missed=2).metrics[-1] == pytest.approx(expected) and 0 < expected < 1


def test_constant_scores_give_chance():
    assert example_metrics(np.zeros(120_000), 1)[0] == pytest.approx(1 / 120_000)
    assert Outcome.of(np.zeros(20), 1).hit == 0.05


def test_examples_of_one_dialogue_widen_the_interval():
    outcomes = [Outcome.of(np.array([float(row // 10 % 2), 0.5]), 1) for row in range(200)]
    (low, high), (wide_low, wide_high) = (
        summarize(outcomes, names)["intervals"]["recall@1"] for names in (np.arange(200), np.arange(200) // 10)
    )
    assert wide_high - wide_low > 2.5 * (high - low)


def test_an_example_without_an_answer_counts_only_against_precision():
    outcomes = [
        Outcome.of(np.array(scores), answers)
        for scores, answers in [([4.0, 0], 1), ([3.0, 0], 1), ([0, 2.0], 1), ([1.0, 0], 0)]
    ]
    found = summarize(outcomes, np.arange(4))
    assert (found["examples"], found["without_answer"], found["recall@1"]) == (3, 1, pytest.approx(2 / 3))
    assert [(row["min_score"], row["coverage"], row["precision"]) for row in thresholds(outcomes, np.arange(4))] == [
        (1, 1, 0.5),
        (2, 0.75, pytest.approx(2 / 3)),
        (3, 0.5, 1),
    ]


def test_drawn_candidates_and_pools():
    examples = [Example([f"q{row}"], [f"a{row % 30}"]) for row in range(90)]

    def candidates(pool=(), count=None):
        stored = ExampleSet.of(examples, pool)
        return [stored.strings(EvaluationSet(stored, count).candidates(row)) for row in range(90)]

    drawn = candidates()
    assert all(len(set(own)) == len(own) == 20 and own[0] == f"a{row % 30}" for row, own in enumerate(drawn))
    assert drawn == candidates()
    assert len({tuple(own[1:]) for own in drawn}) > 30
    pool = ["a0", *(f"p{number}" for number in range(99))]
    assert [len(set(own)) for own in candidates(pool)[:2]] == [100, 101]
    assert {len(own) for own in candidates(pool, 10)} == {10}


def test_an_answer_that_the_pool_lacks_is_missed(capsys):
    examples = [Example(["open?"], ["at 7"]), Example(["dogs?"], ["yes"]), Example(["cats?"], ["no", "never"])]

    def measured(pool, count=None):
        task = EvaluationSet(ExampleSet.of(examples, pool), count)
        task.check("test.csv")
        perfect = (Scores(row, found := task.candidates(row), -np.arange(len(found))) for row in task.rows)
        return [(outcome.hit, outcome.metrics[1]) for outcome in collect(perfect, task)]

    assert measured(["at 7", "no", "maybe"]) == [(1, 1), (0, 0), (1, 0.5)]
    assert "2 of the 4 right answers of test.csv are not among --candidates" in capsys.readouterr().err
    assert measured(["at 7", "no", "maybe"], count=3) == measured(["maybe", "soon"]) == [(1, 1)] * 3
