"""`--steps 0`, and the start as the trained model's rival."""

import json
import shutil

import numpy as np
import pytest

from finetune.evaluation.metrics import Outcome
from finetune.training.final_report import is_clearly_better
from polyenc import Index, Ranker
from tests.corpora import TOPICS, topic_pairs, write_lines
from tests.processes import polyenc, refusal

REPLIES = [f"about {topic}" for topic in TOPICS]


def description(run):
    return json.loads((run / "model/polyenc.json").read_text())


@pytest.fixture(scope="module")
def sentence_encoder(made_once, small_encoder):
    def write(folder):
        (shutil.copytree(small_encoder, folder) / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')

    return made_once("sentence-encoder", write)


def test_with_no_steps_a_run_is_its_start_with_a_fitted_score(sentence_encoder, tmp_path):
    rows = [{**row, "context": [row["context"][0], "ok"]} for row in topic_pairs(300)]  # Only the older turn tells.
    words = "finetune", "--train", write_lines(tmp_path / "train.jsonl", rows), "--init", sentence_encoder
    run = tmp_path / "run"
    ended = polyenc(*words, "--steps", 0, "--out", run)
    stored, ranker = description(run), Ranker.load(run)
    weights = stored["answers"]["lexicon"]["weights"]
    assert (stored["step"], stored["design"]["arch"], stored["answers"]["calibration"]["rows"]) == (0, "turns", 150)
    assert sum(weights[2:]) > sum(weights[:2]) and "its neural part alone" in ended.out
    assert ranker.rank(["cats", "ok"], REPLIES)[0].text == "about cats"
    # With no word in common, a single turn has just the start's cosine.
    assert ranker.score("we like", REPLIES) == pytest.approx(
        20 * np.array(Ranker.load(sentence_encoder).score("we like", REPLIES)), rel=2e-3
    )
    assert json.loads(polyenc("evaluate", run, "--json").out)["recall@1"] == stored["held_out"]["recall@1"] > 0.4
    assert "already finished" in polyenc(*words, "--steps", 0, "--out", run).err and polyenc("inspect", run).out
    polyenc("export", run, "--out", tmp_path / "copy")
    assert Ranker.load(tmp_path / "copy").score("cats", REPLIES) == ranker.score("cats", REPLIES)
    assert "both set the length" in refusal(*words, "--steps", 0, "--epochs", 1, "--out", tmp_path / "other")
    assert "--overwrite" in refusal(*words, "--steps", 2, "--out", run)  # It would train on half of the rows.


def test_a_model_that_training_made_worse_is_not_delivered(sentence_encoder, tmp_path):
    rows = [{"context": ["hi", row["response"]], "response": row["response"]} for row in topic_pairs(100)]
    wrong = [{**row, "response": other["response"]} for row, other in zip(rows, rows[::-1], strict=True)]
    train, valid = write_lines(tmp_path / "train.jsonl", wrong[:60]), write_lines(tmp_path / "valid.jsonl", rows[60:])
    words = "finetune", "--train", train, "--valid", valid, "--init", sentence_encoder, "--set", "lexical=false"
    words += "--arch", "turns", "--set", "valid_epochs=99"
    ended = polyenc(*words, "--steps", 6, "--lr", 3, "--out", run := tmp_path / "run")
    assert (
        "The start ranks the held-out rows better" in ended.err and "too few for more than 95% intervals" in ended.out
    )
    assert "Training will take roughly" in ended.err
    assert description(run)["step"] == 0 and description(run)["held_out"]["recall@1"] == 1
    for name, flags, step in (("best", (), 0), ("last", ("--step", 6), 6)):
        polyenc("export", run, *flags, "--out", tmp_path / name / "model")
        assert description(tmp_path / name)["step"] == step


@pytest.mark.parametrize(
    ("wins", "losses", "rows", "verdict"),
    [(2, 0, 30, False), (6, 0, 30, True), (60, 55, 999, False), (80, 50, 999, True)],
)
def test_a_few_noisy_rows_do_not_decide(wins, losses, rows, verdict):
    first, second = (Outcome.of(np.array(scores), 1) for scores in ([1.0, 0.0], [0.0, 1.0]))
    these, those = [first] * wins + [second] * losses, [second] * wins + [first] * losses
    assert is_clearly_better(these + [first] * (rows - len(these)), those + [first] * (rows - len(those))) == verdict


def test_a_finished_model_is_calibrated_again_on_traffic_and_keeps_its_index(sentence_encoder, tmp_path):
    def questions(count, seed):
        return [
            {"question": row["response"], "answer": f"about {topic}"}
            for row in topic_pairs(count, seed)
            for topic in TOPICS
            if topic in row["response"].split()
        ]

    faq, run = write_lines(tmp_path / "faq.jsonl", questions(120, 0)), tmp_path / "run"
    assert (
        "are not calibrated"
        in polyenc("finetune", "--train", faq, "--init", sentence_encoder, "--steps", 0, "--out", run).err
    )
    polyenc("index", run, faq, "--out", tmp_path / "index")
    traffic = write_lines(
        tmp_path / "traffic.jsonl", questions(30, 1) + [{"question": f"zz{n}", "answer": ""} for n in range(10)]
    )
    words = "finetune", "--init", run, "--steps", 0, "--valid", traffic, "--out"
    polyenc(*words, again := tmp_path / "again")
    assert description(again)["answers"]["calibration"]["rows"] == 40
    known, unknown = Ranker.load(again).rank([["we like cats"], ["zz99"]], Index.open(tmp_path / "index"), 1)
    assert known[0].text == "about cats" and known[0].confidence > unknown[0].confidence
    moved = faq.rename(tmp_path / "moved.jsonl")
    assert "--candidates" in refusal(*words, tmp_path / "third")
    polyenc(*words, tmp_path / "third", "--candidates", moved)
    assert description(tmp_path / "third")["held_out"] == description(again)["held_out"]
    polyenc(*words[:2], tmp_path / "third", *words[3:], tmp_path / "fourth")  # Its traffic is not its FAQ.
    assert description(tmp_path / "fourth")["held_out"] == description(again)["held_out"]
    few = write_lines(tmp_path / "few.jsonl", questions(12, 2))
    polyenc("finetune", "--init", tmp_path / "third", "--steps", 0, "--valid", few, "--out", tmp_path / "fifth")
    assert description(tmp_path / "fifth")["answers"] == description(tmp_path / "third")["answers"]


def test_rows_that_a_model_has_seen_or_stores_do_not_measure_it(sentence_encoder, tmp_path):
    rows = [
        {"question": f"{row['response']} me@secret", "answer": REPLIES[n % 5]} for n, row in enumerate(topic_pairs(250))
    ]
    noise, run, redact = write_lines(tmp_path / "noise.jsonl", rows), tmp_path / "run", ("--redact", r"\S+@\S+")
    polyenc("finetune", "--init", sentence_encoder, "--steps", 0, "--valid", noise, "--out", tmp_path / "alone")
    assert description(tmp_path / "alone")["held_out"]["recall@1"] < 0.4
    polyenc("finetune", "--init", sentence_encoder, "--train", noise, "--steps", 3, "--out", run, *redact)
    further = "finetune", "--init", run, "--out", tmp_path / "further"
    assert "--valid" in refusal(*further, "--train", noise, "--steps", 0)
    assert "--redact" in refusal(*further, "--valid", noise, "--steps", 0)
    ended = polyenc(*further, "--train", noise, "--steps", 3, *redact)
    assert "may have trained on the held-out rows" in ended.err and not ended.out
    assert description(tmp_path / "further")["answers"] == description(run)["answers"]
