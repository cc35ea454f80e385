"""Confidences, on scores whose true chances are known."""

import json
import shutil

import numpy as np
import pytest

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.evaluation.scoring import Scores
from finetune.model.head_config import Calibration
from finetune.search.confidence import TopScores, Trial, confidences, fit_calibration
from finetune.training.calibration import calibrate
from polyenc import Ranker, UserError
from tests.corpora import TOPICS


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits))


def test_with_few_candidates_it_is_a_softmax_with_two_more_outcomes():
    scores = np.array([3.0, 1.0, 0.5])
    found = confidences(Calibration(0.5, 2.0), TopScores.of(scores[::-1], out_of_scope=1.5))
    assert found == pytest.approx(softmax(0.5 * np.array([*scores, 2.0, 1.5]))[:3])


@pytest.mark.parametrize("candidates", [21, 1000, 100_000])
def test_tied_candidates_get_chance_though_only_the_leaders_are_seen(candidates):
    assert confidences(Calibration(), TopScores.of(np.zeros(candidates)))[0] == pytest.approx(1 / candidates)


@pytest.mark.parametrize("power", [0.5, 1, 1.5])
@pytest.mark.parametrize("candidates", [100, 10_000])
def test_unseen_candidates_are_summed_rightly_where_the_chances_follow_a_power_law(candidates, power):
    scores = -power * np.log(np.arange(1, candidates + 1))
    assert confidences(Calibration(), TopScores.of(scores))[0] == pytest.approx(softmax(scores)[0], rel=0.01)


def test_with_normal_scores_the_estimate_is_a_little_low():
    drawn = np.random.default_rng(0).normal(0, 3, (200, 100))
    ratios = [confidences(Calibration(), TopScores.of(scores))[0] / softmax(scores).max() for scores in drawn]
    assert 0.95 < np.median(ratios) <= 1


def test_fitting_finds_the_true_chances():
    rng, true = np.random.default_rng(0), Calibration(0.4, 6.0)
    evidence = [TopScores.of(rng.normal(rng.normal(0, 3), 6, 15)) for _ in range(3000)]
    chances = np.array([confidences(true, own)[0] for own in evidence])
    fitted = fit_calibration(list(map(Trial, evidence, rng.random(3000) < chances)), 3000)
    assert np.abs([confidences(fitted, own)[0] for own in evidence] - chances).mean() < 0.03


def faq_scores(count, first, seed=0):
    """Against 20 answers, of which the first scores about `first`."""
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.normal(first, 1.5, count), rng.normal(8, 1.5, (count, 19))])


def calibrated(in_scope, out_of_scope=(), is_faq=True):
    answers = [f"answer {number}" for number in range(20)]
    examples = [Example(["asked"], answers[:1])] * len(in_scope) + [Example(["other"], [])] * len(out_of_scope)
    task = EvaluationSet(ExampleSet.of(examples, answers, [("stored", answers[0])] * is_faq))
    scored = [Scores(row, task.candidates(row), scores) for row, scores in enumerate([*in_scope, *out_of_scope])]
    return calibrate(scored, task, None)


def first_confidences(calibration, scores):
    return np.array([confidences(calibration, TopScores.of(row))[0] for row in scores])


def test_a_few_easy_rows_leave_doubt_about_questions_that_only_resemble_them():
    held_out, familiar, resembling = faq_scores(33, 19), faq_scores(200, 19, 1), faq_scores(200, 15, 2)
    calibration = calibrated(held_out)
    assert 0.9 < np.median(first_confidences(calibration, familiar)) < 0.98
    assert np.median(first_confidences(calibration, resembling)) < 0.5
    assert (first_confidences(calibration, resembling) >= 0.9).mean() < 0.05
    assert np.median(first_confidences(calibrated(held_out, is_faq=False), resembling)) > 0.65


def test_many_rows_or_real_out_of_scope_questions_outweigh_the_near_misses():
    def of_terse_questions(*held_out):
        return np.median(first_confidences(calibrated(*held_out), faq_scores(200, 16, 2)))

    with_few_rows = of_terse_questions(faq_scores(60, 19))
    assert of_terse_questions(faq_scores(60, 19), faq_scores(40, 8, 1)) > with_few_rows + 0.2
    assert of_terse_questions(faq_scores(1000, 19)) > with_few_rows + 0.2


def test_calibrated_on_traffic_the_confidences_add_up_to_its_right_answers():
    calibration = calibrated(faq_scores(200, 17), faq_scores(150, 14, 1))
    in_scope, out_of_scope = faq_scores(400, 17, 2), faq_scores(300, 14, 3)
    claimed = first_confidences(calibration, [*in_scope, *out_of_scope]).sum()
    assert claimed == pytest.approx((in_scope.argmax(1) == 0).sum(), rel=0.05)


@pytest.mark.parametrize("scale", [0.01, 100])
def test_confidences_do_not_depend_on_the_range_of_the_scores(scale):
    scores = faq_scores(33, 14)
    moved = scale * (scores - 50)
    expected = first_confidences(calibrated(scores), scores)
    assert first_confidences(calibrated(moved), moved) == pytest.approx(expected)


def test_it_does_not_depend_on_top_and_filters_results(trained):
    ranker, candidates = Ranker.load(trained("poly")), [f"{word} {topic}" for word in ("my", "no") for topic in TOPICS]
    few, many = (ranker.rank("we like cats", candidates, top) for top in (2, 48))
    chances = [result.confidence for result in many]
    assert [result.confidence for result in few] == pytest.approx(chances[:2])
    assert chances == sorted(chances, reverse=True) and 0 < chances[-1] < chances[0] < 1
    assert ranker.rank("we like cats", candidates, min_confidence=(chances[1] + chances[2]) / 2) == few
    with pytest.raises(UserError, match="from 0 to 1"):
        ranker.rank("we like cats", candidates, min_confidence=90)


def test_a_model_without_a_calibration_says_so_and_a_damaged_one_is_refused(tmp_path, trained, capsys):
    model = shutil.copytree(trained("poly") / "model", tmp_path / "model")
    description = json.loads((model / "polyenc.json").read_text())
    assert description["answers"]["calibration"]["rows"] == 60
    (model / "polyenc.json").write_text(json.dumps({**description, "answers": {}}))
    Ranker.load(model).rank("cats", TOPICS, min_confidence=0.5)
    assert "no calibration" in capsys.readouterr().err
    (model / "polyenc.json").write_text(json.dumps({**description, "answers": {"calibration": {"sharpness": -1}}}))
    with pytest.raises(UserError, match="damaged"):
        Ranker.load(model)
