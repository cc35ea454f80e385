"""What an index stores and returns of a user's rows."""

import copy
import csv
import pickle
import shutil
import tempfile
from pathlib import Path

import openpyxl
import pytest

from finetune.data.candidates import read_pool
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from polyenc import Index, Ranker, UserError, read_candidates
from tests.corpora import TOPICS

FIXTURES = Path(__file__).parents[1] / "fixtures/version-2"
ROWS = [(f"{verb} {topic}", f"on {topic}") for topic in TOPICS[:4] for verb in ("we like", "you see", "old")]


@pytest.fixture(scope="module")
def ranker():
    """It matches stored questions."""
    return Ranker.load(FIXTURES / "faq")


@pytest.fixture
def table(tmp_path):
    def write(header, rows):
        with (tmp_path / "table.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header.split(), *rows])
        return tmp_path / "table.csv"

    return write


def stored_bytes(index, folder):
    index.save(folder)
    return b"".join(path.read_bytes() for path in folder.iterdir())


def everything(ranker, candidates, context="we like cats", **options):
    return [result.to_json() for result in ranker.rank(context, candidates, top=99, **options)]


@pytest.mark.parametrize("header", ["question answer URL email note", "title text URL email note"])
def test_only_named_columns_are_stored_and_returned(ranker, tmp_path, header):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for row in [header.split(), *([*row, f"/{row[1]}", "ann@private", "private note"] for row in ROWS)]:
        book.active.append(row)
    book.active.column_dimensions["E"].hidden = True
    book.save(path)
    for fields in (None, ["URL"], "url"):
        stored = stored_bytes(ranker.index(read_candidates(path, fields=fields)), tmp_path / "index")
        assert b"private" not in stored and (b"/on cats" in stored) == bool(fields)
        results = ranker.rank("cats", index := Index.open(tmp_path / "index"))
        assert [result.fields for result in results] == [
            {"url": "/" + r.text.splitlines()[-1]} if fields else {} for r in results
        ]
    assert len(results) == (5 if "title" in header else 4) and not ranker.rank("cats", index, fields=[])[0].fields
    with pytest.raises(UserError, match="no field 'email'; it has url"):
        ranker.rank("cats", index, fields=["email"])
    with pytest.raises(UserError, match=r"no such column\. Did you mean 'email'"):
        read_candidates(path, fields="url,emial")


def test_an_older_index_keeps_its_fields_and_returns_those_that_are_named(ranker, tmp_path):
    Index.open(FIXTURES / "faq-index").save(tmp_path)
    fresh = everything(ranker, read_candidates(FIXTURES / "sheet.jsonl", fields="url"))
    for index in map(Index.open, (FIXTURES / "faq-index", tmp_path)):
        assert not any(result.fields for result in ranker.rank("cats", index))
        named = ranker.rank("we like cats", index, fields="url")
        assert [(result.id, result.fields) for result in named] == [(item["id"], item["fields"]) for item in fresh]


def test_a_stored_index_of_version_3_opens_whole(ranker):
    """Written by `polyenc index version-2/faq version-3/sheet.csv --fields tenant --out version-3/faq-index`."""
    results = ranker.rank("cats", Index.open(FIXTURES.parent / "version-3/faq-index"))
    with (FIXTURES.parent / "version-3/sheet.csv").open() as file:
        rows = [row[:4] for row in csv.reader(file) if row[2]][1:]
    assert sorted([result.id, result.question, result.text, result.fields["tenant"]] for result in results) == rows


def test_redaction_covers_ids_and_keeps_them_apart(ranker, table, tmp_path):
    ids = ["ann@private", "bo@private", "#1", "kept  as it is"]
    path = table("id question answer by", [(name, f"q {name}", f"answer {n // 2}", name) for n, name in enumerate(ids)])
    candidates = read_candidates(path, redact=[r"\S+@\S+"], fields="by")
    assert list(candidates) == ["#0", "##1", "#1", "kept  as it is"]
    assert b"private" not in stored_bytes(ranker.index(candidates), tmp_path / "index")
    assert len(ranker.rank("q", candidates)) == 4
    assert list(read_candidates([{"id": 4242, "text": "a"}, {"id": 7, "text": "b"}], redact=[r"\d{4}"])) == ["#0", 7]
    nested = read_candidates([{"text": "a", "by": {"to": ["dear\nAnn"]}}], redact=[r"\bAnn"], fields="by")
    assert ranker.rank("q", nested)[0].fields == {"by": '{"to":["dear"]}'}


def test_each_id_is_a_result_with_the_fields_of_its_row(ranker, table):
    rows = [("a1", *ROWS[0], "A"), ("a2", *ROWS[3], "A"), ("b2", *ROWS[4], "B"), ("c2", *ROWS[3], "C")]
    path = table("id question answer tenant", [*rows, ("d2", "", ROWS[3][1], "D")])
    candidates = read_candidates(path, fields="tenant")
    merged = {result.text: result for result in ranker.rank("dogs", read_candidates(path, columns="id=none"))}
    for reranker in (ranker, None):
        results = ranker.rank("dogs", candidates, rerank=reranker)
        found = sorted((result.id, result.question, result.text, result.fields["tenant"]) for result in results)
        assert found == [*rows, ("d2", None, ROWS[3][1], "D")]
    assert len(merged) == 2 and all(result.confidence == merged[result.text].confidence for result in results)
    documents = read_candidates(table("id text", [("x", "cats"), ("y", "cats"), ("z", "dogs")]))
    assert sorted(result.id for result in ranker.rank("cats", documents)) == ["x", "y", "z"]
    assert len(ranker.rank("cats", documents, top=1)) == 1


def test_questions_follow_their_answer_through_changes_to_the_dict(ranker, table):
    candidates = read_candidates(table("question answer", [*ROWS, ("often here", "")]))
    expected = [pytest.approx(result, abs=1e-4) for result in everything(ranker, candidates)]
    moved = copy.copy(candidates)
    moved[0] = moved.pop(0)
    for changed in (moved, dict(reversed(candidates.items())), pickle.loads(pickle.dumps(candidates))):
        assert everything(ranker, changed) == expected
    del moved[1]
    moved[2], moved["new"] = "reworded", "added"
    found = {result.text: (result.question or " ").split(" ")[-1] for result in ranker.rank("cats", moved)}
    assert found == {"on cats": "cats", "reworded": TOPICS[2], f"on {TOPICS[3]}": TOPICS[3], "added": ""}


@pytest.mark.parametrize(
    ("header", "rows", "count", "options"),
    [
        ("question answer", [*ROWS, ('["card", "declined"]', "on cats")], 13, {}),
        ("question answer is_correct", [(*row, 1) for row in ROWS] + [(ROWS[0][0], "wrong", 0)], 12, {}),
        ("question answer wrong_answer", [(*row, "wrong") for row in ROWS], 12, {}),
        ("question answer", [*ROWS, ("out of scope", "")], 13, {}),
        ("question answer", [*ROWS, ("out of scope", "")], 12, {"skip_bad_rows": True}),
        ("text intent", ROWS, 12, {}),
    ],
)
def test_the_index_holds_what_finetune_trains_on(table, header, rows, count, options):
    path = str(table(header, rows))
    answers, questions = read_pool(with_questions=True, options=TaskOptions(candidates=path, **options))
    examples = read_examples(path, TaskOptions(**options))
    trained = [(" ".join(example.context), answer) for example in examples for answer in example.responses or [None]]
    assert sorted(questions, key=str) == sorted(trained, key=str) and len(questions) == count
    assert answers == [f"on {topic}" for topic in TOPICS[:4]]


def test_wrong_answers_are_left_out_of_any_table(table):
    path = table("question answer is_correct", [(*row, n % 6 < 3) for n, row in enumerate(ROWS)])
    assert list(read_candidates(path, columns="text=answer").values()) == [ROWS[0][1], ROWS[6][1]]
    talks = [{"turns": ["hi", reply], "label": label} for reply, label in (("hello", 1), ("go away", 0))]
    assert list(read_candidates(talks).values()) == ["hello"]


def test_blank_answers_that_mean_as_above_are_refused(table):
    path = table("question answer", [(question, answer * (n % 3 == 0)) for n, (question, answer) in enumerate(ROWS)])
    with pytest.raises(UserError, match=r"empty in 8 of the 12 rows, the first at .*line 3"):
        read_candidates(path)


def test_a_text_beside_a_category_may_be_a_document_or_a_question(table):
    path = table("text category", ROWS)
    with pytest.raises(UserError, match=r"--columns text=text\..*--columns context=text,response=category\."):
        read_candidates(path)
    assert len(read_candidates(path, columns="text=text")) == 12
    assert len(read_candidates(path, columns="context=text,response=category")) == 4
    assert len(read_candidates(table("id text category", [(n, *row) for n, row in enumerate(ROWS)]))) == 12


def test_a_document_is_indexed_whole_under_its_id(table):
    path = table("id title text", [("a", "Cats", "They purr."), ("b", "", "No title."), ("c", "A list", '["x", "y"]')])
    expected = {"a": "Cats\nThey purr.", "b": "No title.", "c": 'A list\n["x", "y"]'}
    assert read_candidates(path, columns="text=title+text") == expected
    assert read_candidates(path) == expected
    assert read_candidates(path, columns="text=text")["c"] == '["x", "y"]'


@pytest.mark.parametrize("model", ["faq/model", "onnx"])
def test_an_open_index_and_model_outlast_writes_into_their_files(tmp_path, monkeypatch, model):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    folders = [Path(shutil.copytree(FIXTURES / name, tmp_path / name)) for name in (model, "faq-index")]
    ranker, index = Ranker.load(folders[0]), Index.open(folders[1])
    before = everything(ranker, index)
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        path.write_bytes(bytes(path.stat().st_size))
    assert everything(ranker, index) == before and not list(scratch.glob("polyenc*"))
