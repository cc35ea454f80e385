"""Sheets of questions and answers, from `finetune` to `rank`."""

import csv
import json
import random
import shutil

import numpy as np
import openpyxl
import pytest
import torch

from finetune.data.splitting import TrainingFile
from finetune.objectives import faq as faq_objective
from finetune.plan import given_values, plan_finetuning
from polyenc import Index, Ranker, read_candidates
from pretrain.engine.saving.run_folder import RunFolder, read_log
from tests.corpora import TOPICS, sentence, topic_pairs, write_lines
from tests.finetune.test_training import weights
from tests.processes import polyenc, refusal

KNOWN, OTHER = TOPICS[:12], TOPICS[12:16]
STEPS = ("--steps", 24, "--global-batch-size", 32, "--set", "valid_share=0.25", "--dropout", 0.1)


def answer_to(topic):
    return f"answer {KNOWN.index(topic)}" if topic in KNOWN else ""


def sheet_rows(each, seed):
    rng = random.Random(seed)
    topics = [*OTHER * 2, *KNOWN * each]
    return [(f"{topic} {sentence(rng, topic)}", answer_to(topic), f"/help/{topic}") for topic in topics]


def write_sheet(path, rows, header=("question", "answer", "URL")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.fixture(scope="session")
def sheet(made_once):
    return made_once("sheet.csv", lambda path: write_sheet(path, sheet_rows(10, 0)))


@pytest.fixture(scope="session")
def faq(made_once, sheet, small_encoder):
    def train(run):
        ended = polyenc("finetune", "--train", sheet, "--init", small_encoder, "--out", run, *STEPS)
        run.with_suffix(".log").write_text(ended.out + ended.err)

    return made_once("faq", train)


def planned(tmp_path, train, encoder, recipe=None, **flags):
    flags = {"train": str(train), "init": str(encoder), **flags}
    return plan_finetuning(given_values(recipe, flags), RunFolder(tmp_path / "run"), recipe, flags).config


def test_a_sheet_is_noticed_unless_the_command_names_a_model(tmp_path, sheet, small_encoder, task_files):
    def kind(train, recipe=None, **flags):
        config = planned(tmp_path, train, small_encoder, recipe, **flags)
        return config.faq, config.arch, config.shared_tower, config.all_answers

    single = write_sheet(tmp_path / "single.csv", [(f"{topic}?", f"{topic}!", "") for topic in TOPICS])
    assert kind(sheet) == kind(single) == (True, "bi", True, True)
    assert kind(sheet, codes=8) == (False, "poly", False, True)
    assert kind(sheet, faq=False) == (False, "late", True, True)
    assert kind(sheet, "convai2", global_batch_size=8) == (False, "poly", False, True)
    assert kind(sheet, arch="bi") == (False, "bi", False, True)
    assert kind(task_files[0]) == (False, "late", True, False)


def test_mistaken_settings_and_sheets_are_refused(tmp_path, sheet, small_encoder, task_files):
    def message(train, *flags):
        return refusal("finetune", "--train", train, "--init", small_encoder, "--out", tmp_path / "run", *flags)

    assert "several turns" in message(task_files[0], "--set", "faq=true")
    assert "objective=faq trains --arch bi" in message(sheet, "--set", "faq=true", "--arch", "poly")
    once = [
        (question, answer * (number % 3 == 0), url) for number, (question, answer, url) in enumerate(sheet_rows(5, 0))
    ]
    assert "response is empty in 48 of the 68 rows" in message(write_sheet(tmp_path / "once.csv", once))
    dialogues = write_lines(tmp_path / "chat.jsonl", [{"context": "hi", "response": ""}, *topic_pairs(20)])
    assert "line 1: the response is empty" in message(dialogues)
    assert not (tmp_path / "run").exists()


def test_the_report_is_from_rows_that_the_model_had_not_seen(faq, sheet):
    *_, last = read_log(faq / "validation.jsonl")
    stored, said = json.loads((faq / "model/polyenc.json").read_text()), faq.with_suffix(".log").read_text()
    assert (last["step"], stored["step"]) == (16, 24)
    figures = json.loads(polyenc("evaluate", faq, "--json").out)
    assert figures["recall@1"] == last["recall@1"] == stored["held_out"]["recall@1"]
    assert figures["candidates"] == len(KNOWN) and figures["calibration_rows"] >= 30
    names = ("untrained, nearest stored question", "BM25, nearest stored question", "most frequent answer")
    assert all(text in said for text in (*names, "8 question(s) have no answer", "trained on all rows"))
    assert "trained on all its rows" in refusal("evaluate", faq, "--candidates", sheet)
    assert "find themselves" in polyenc("evaluate", faq, "--data", sheet, "--candidates", sheet).err


def test_an_answer_comes_once_with_the_log_sum_exp_of_its_texts(tmp_path, faq, sheet):
    polyenc("index", faq, sheet, "--out", tmp_path / "index", "--fields", "URL")
    ranker, rows, query = Ranker.load(faq), sheet_rows(10, 0), "we like cats"
    results = ranker.rank(query, Index.open(tmp_path / "index"), top=100)
    assert sorted(result.text for result in results) == sorted(map(answer_to, KNOWN))
    for result in results:
        questions = list(dict.fromkeys(question for question, answer, _ in rows if answer == result.text))
        scores = torch.tensor(ranker.score(query, [*questions, result.text]))
        assert result.score == pytest.approx(scores.logsumexp(0).item(), abs=1e-3)
        assert result.question == questions[scores[:-1].argmax()]
        assert list(result.fields.values()) == [f"/help/{KNOWN[result.id]}"]
    assert results[0].text == answer_to("cats") and sum(result.confidence for result in results) <= 1
    (line,) = polyenc("rank", faq, "--candidates", sheet, "--top", 1, "--fields", "url", stdin=query).out.splitlines()
    (first,) = json.loads(line)["results"]
    assert first == {**results[0].to_json(), **{key: pytest.approx(first[key]) for key in ("score", "confidence")}}
    assert first["confidence"] == pytest.approx(results[0].confidence, abs=1e-4)
    frame = [{"Frage": question, "Antwort": answer, "URL": url} for question, answer, url in rows]
    for candidates in (
        read_candidates(sheet),
        read_candidates(frame, columns={"context": "Frage", "response": "Antwort"}),
    ):
        assert ranker.rank(query, candidates, top=1)[0].question == results[0].question
    edited = write_sheet(tmp_path / "edited.csv", [*rows, ("a new one on cats", answer_to("cats"), "/new")])
    questions = len({row[:2] for row in rows}) + 1
    expected = f"{len(KNOWN)} candidates and {questions} stored questions; 1 encoded"
    assert expected in polyenc("index", faq, edited, "--out", tmp_path / "index").err


def test_evaluate_measures_what_rank_serves(tmp_path, faq, sheet):
    rows = sheet_rows(3, 1)
    test = write_sheet(tmp_path / "test.csv", rows)
    figures = json.loads(polyenc("evaluate", faq, "--data", test, "--candidates", sheet, "--json").out)
    ended = polyenc("rank", faq, "--candidates", sheet, stdin="\n".join(row[0] for row in rows))
    firsts = [json.loads(line)["results"][0] for line in ended.out.splitlines()]
    hits = np.array([first["text"] == row[1] for first, row in zip(firsts, rows, strict=True)])
    confidences = np.array([first["confidence"] for first in firsts])
    assert figures["recall@1"] == pytest.approx(hits[8:].mean()) and figures["recall@1"] > 0.8
    assert confidences[:8].mean() < confidences[8:].mean() - 0.3
    for row in figures["confidence_thresholds"]:
        kept = confidences >= row["min_confidence"]
        assert (row["coverage"], row["precision"]) == pytest.approx((kept.mean(), hits[kept].mean()))
    silent = polyenc("rank", faq, "--candidates", sheet, "--min-confidence", 0.6, stdin=sheet_rows(10, 0)[0][0])
    assert json.loads(silent.out)["results"] == []


def test_other_models_match_only_the_answers(trained, sheet):
    (line,) = polyenc("rank", trained("poly"), "--candidates", sheet, stdin="cats").out.splitlines()
    assert [list(result) for result in json.loads(line)["results"]] == [["id", "text", "score", "confidence"]] * 5


def test_a_model_with_one_answer_for_all_is_shown_up(tmp_path, small_encoder):
    rng = random.Random(0)
    rows = [(sentence(rng, rng.choice(TOPICS)), "yes" if number % 20 else f"no {number}", "") for number in range(200)]
    command = ["finetune", "--train", write_sheet(tmp_path / "skewed.csv", rows), "--init", small_encoder]
    ended = polyenc(*command, "--out", tmp_path / "run", "--arch", "bi", "--steps", 1, "--set", "valid_share=0.3")
    assert "no better than a baseline" in ended.err
    baselines = json.loads(polyenc("evaluate", tmp_path / "run", "--json").out)["baselines"]
    held_out = [line["response"] for line in read_log(tmp_path / "run/valid.jsonl")]
    assert baselines["most_frequent"]["recall@1"] == pytest.approx(held_out.count("yes") / len(held_out))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_mistakes_are_a_sheet_in_which_text_stays_text(tmp_path, faq, sheet, suffix):
    on_cats, other = (next(row[0] for row in sheet_rows(10, 0) if row[1] == answer_to(own)) for own in KNOWN[:3:2])
    odd = [f"{formula} {on_cats} {on_cats}" for formula in ('=A1&"b"', "@SUM(A1)", "-2\ufffe\uffff")]
    rows = [*((text, answer_to("dogs"), "") for text in odd), (other, answer_to("dogs"), "")]
    test, out = write_sheet(tmp_path / "test.csv", [*rows, sheet_rows(10, 0)[9]]), tmp_path / f"wrong{suffix}"
    command = ["evaluate", faq, "--data", test, "--candidates", sheet, "--mistakes", out]
    assert "lists 4 mistakes" in polyenc(*command).err
    odd[2] = odd[2].replace("\ufffe\uffff", r"\ufffe\uffff")  # XML forbids them.
    if suffix == ".csv":
        header, *found = csv.reader(out.read_text(encoding="utf-8-sig").splitlines())
        assert sorted(row[2] for row in found[:3]) == sorted(f"'{text}" for text in odd)
    else:
        book = openpyxl.load_workbook(out)
        header, *found = book["Mistakes"].values
        assert sorted(row[2] for row in found[:3]) == sorted(odd)
        assert {cell.data_type for cell in book["Mistakes"]["C"]} == {"s"}
        assert list(book["Confusions"].values)[1][1:] == (answer_to("dogs"), answer_to("cats"), 3)
    assert header[-1] == "times confused" and [int(row[-1]) for row in found] == [3, 3, 3, 1]
    assert "--overwrite" in refusal(*command)


@pytest.mark.slow
def test_a_stopped_run_and_an_export_end_as_the_whole_one(tmp_path, faq, sheet, small_encoder):
    command = ["finetune", "--train", sheet, "--init", small_encoder, *STEPS, "--out", tmp_path / "run"]
    polyenc(*command, "--save-steps", 10, "--keep-checkpoints", 5)
    polyenc("finetune", "--from", tmp_path / "run", "--from-step", 20, "--out", tmp_path / "branch")
    for late in sorted((tmp_path / "run/checkpoints").iterdir())[1:]:
        shutil.rmtree(late)
    for path in ("valid-scores.npz", "model/polyenc.json"):
        (tmp_path / "run" / path).unlink()
    shutil.rmtree(tmp_path / "run/model")
    assert "Continuing from step 10" in polyenc(*command).err
    polyenc("export", faq, "--out", tmp_path / "exported/model")
    answers = json.loads((faq / "model/polyenc.json").read_text())["answers"]
    for run in ("run", "branch", "exported"):
        assert all(torch.equal(value, weights(tmp_path / run)[name]) for name, value in weights(faq).items())
        assert json.loads((tmp_path / run / "model/polyenc.json").read_text())["answers"] == answers


@pytest.mark.slow
def test_a_sheets_model_trains_further_on_two_ranks(tmp_path, faq):
    more = write_sheet(tmp_path / "more.csv", sheet_rows(10, 2))
    polyenc("finetune", "--train", more, "--init", faq, "--out", tmp_path / "run", *STEPS, "--steps", 3, ranks=2)
    assert json.loads((tmp_path / "run/model/polyenc.json").read_text())["answers"]["matches_questions"]
    one, two = (json.loads(polyenc("evaluate", tmp_path / "run", "--json", ranks=ranks).out) for ranks in (1, 2))
    assert one == two and one["recall@1"] > 0.8


@pytest.mark.slow
def test_an_onnx_export_keeps_the_questions_and_the_calibration(tmp_path, faq, sheet):
    polyenc("export", faq, "--to", "onnx", "--out", tmp_path / "onnx")
    found, expected = (Ranker.load(own).rank("cats", read_candidates(sheet)) for own in (tmp_path / "onnx", faq))
    assert [(own.text, own.question) for own in found] == [(own.text, own.question) for own in expected]
    assert [own.confidence for own in found] == pytest.approx([own.confidence for own in expected], abs=1e-4)


def test_a_stray_list_of_turns_is_one_question(tmp_path, small_encoder):
    path = write_lines(
        tmp_path / "stray.jsonl",
        [
            {"question": ["cats", "purr"], "answer": answer_to("cats")},
            *({"question": question, "answer": answer} for question, answer, _ in sheet_rows(3, 0)),
        ],
    )
    config = planned(tmp_path, path, small_encoder)
    train = faq_objective.OBJECTIVE.split(TrainingFile.read(config), config).train
    assert (config.faq, config.arch) == (True, "bi") and set(train.contexts.lengths) == {1}
    assert "cats purr" in train.strings(train.contexts.values)
