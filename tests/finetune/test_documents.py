"""Long candidates, titles, filters and reranking."""

import json

import numpy as np
import pytest

import polyenc as api
from finetune.model.passages import split_passages
from polyenc import Index, Ranker, UserError
from tests.corpora import write_lines
from tests.finetune.random_rankers import save_ranker
from tests.finetune.test_lexical import LONG, REPLIES, hybrid, tokenizer  # noqa: F401
from tests.processes import polyenc, refusal


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):  # noqa: F811
    return hybrid(tmp_path_factory.mktemp("model"), tokenizer, "bi", matches_questions=True)


@pytest.fixture(scope="module")
def cross(tmp_path_factory, tokenizer):  # noqa: F811
    return save_ranker(tmp_path_factory.mktemp("cross"), tokenizer, "cross")


def results(*words, stdin):
    return [json.loads(line)["results"] for line in polyenc("rank", *words, stdin=stdin).out.splitlines()]


@pytest.mark.parametrize("limit", [1, 9, 20])
@pytest.mark.parametrize("text", [LONG, "没有空格的文字" * 9, "x" * 99])
def test_passages_leave_nothing_out(tokenizer, text, limit):  # noqa: F811
    (passages,) = split_passages(tokenizer, limit, [text])
    assert len(passages) > 1 and text.startswith(passages[0]) and text.endswith(passages[-1])
    assert all(passage in text for passage in passages)
    assert sum(map(len, passages)) >= len(text.replace(" ", ""))
    if text == LONG and limit == 20:
        assert all(any(word in passage.split() for passage in passages) for word in text.split())
        assert max(map(len, tokenizer.encode(passages))) <= limit + 1


def test_a_document_is_found_by_its_title_and_its_depths_and_comes_once(model, tmp_path):
    rows = [{"id": f"d{n}", "title": f"title{n}", "text": f"{LONG} deep{n}"} for n in range(30)]
    rows.append({"id": "bare", "text": "cats"})
    documents = write_lines(tmp_path / "documents.jsonl", rows)
    assert "31 candidates in" in polyenc("index", model, documents, "--out", tmp_path / "index").err
    by_title, by_depth = results(model, "--index", tmp_path / "index", "--top", 25, stdin="title7\ndeep21\n")
    assert by_title[0]["id"] == "d7" and by_title[0]["passage"].startswith("title7")
    assert by_depth[0]["id"] == "d21" and by_depth[0]["passage"].endswith("deep21")
    assert len({result["id"] for result in by_depth}) == 25
    write_lines(documents, rows[1:])
    assert " 0 encoded" in polyenc("index", model, documents, "--out", tmp_path / "index").err
    # A task file need not repeat the titles.
    task = write_lines(tmp_path / "task.jsonl", [{"context": f"title{n}", "response": rows[n]["text"]} for n in (3, 4)])
    found = json.loads(polyenc("evaluate", model, "--data", task, "--candidates", documents, "--json").out)
    assert (found["candidates"], found["ndcg@10"]) == (30, 1) and found["neural"]["ndcg@10"] < 1
    assert all("ndcg@10" in baseline for baseline in found["baselines"].values())


@pytest.mark.parametrize("kind", ["documents", "ids", "some ids", "faq"])
def test_a_filter_gives_what_that_tenants_rows_give_alone(model, tmp_path, kind):
    texts = [*REPLIES[:12], LONG]
    rows = [{"tenant": "big", "text": text, "note": "theirs"} for text in texts]
    rows += [{"tenant": "7", "text": text, "note": "ours"} for text in (texts[3], LONG, "only ours")]
    if kind == "ids":
        rows = [{"id": f"{row['tenant']}/{number}", **row} for number, row in enumerate(rows)]
    if kind == "faq":
        rows = [{"question": f"{row['note']} {row['text'][:9]}", "answer": row.pop("text"), **row} for row in rows]
        rows.append({"question": "who won", "answer": "", "tenant": "", "note": ""})
        rows.insert(0, {"question": "theirs cats", "answer": "", "tenant": "big", "note": ""})
    if kind == "some ids":
        rows = [{"id": f"big/{number}" if row["tenant"] == "big" else None, **row} for number, row in enumerate(rows)]
    ranker = Ranker.load(model)
    ranker.index(api.read_candidates(rows, fields="tenant,note")).save(tmp_path / "index")
    index, alone = (
        Index.open(tmp_path / "index"),
        api.read_candidates([row for row in rows if row["tenant"] != "big"], fields="tenant,note"),
    )
    for _ in range(2):  # The second time it is remembered.
        found, expected = ranker.rank("theirs cats", index, where={"tenant": 7}), ranker.rank("theirs cats", alone)
        assert [(r.text, r.question, r.passage, r.fields) for r in found] == [
            (r.text, r.question, r.passage, {"tenant": "7", "note": "ours"}) for r in expected
        ]
        assert np.allclose(
            [(r.score, r.confidence) for r in found], [(r.score, r.confidence) for r in expected], atol=1e-4
        )
    assert not any("big" in str(result.id) for result in found)
    assert len(found) == 3 and ranker.rank([["cats"]], index, where={"tenant": "7", "note": "theirs"}) == [[]]
    assert len({r.text for r in ranker.rank("cats", index, 99, where={"Tenant": ["7", "big"]})}) == 14
    for wrong in ({"tenat": "7"}, {"tenant": None}, "tenant=7", []):
        with pytest.raises(UserError, match=r"no field 'tenat'|where takes"):
            ranker.rank("cats", index, where=wrong)


def test_rank_filters_by_a_column_that_it_does_not_return(model, tmp_path):
    path = write_lines(
        tmp_path / "rows.jsonl", [{"text": text, "tenant": text[0]} for text in ("a1", "b1", "c1", "a2")]
    )
    (found,) = results(model, "--candidates", path, "--where", "tenant=a", "--where", "tenant=c", stdin="b1\n")
    assert sorted(result["text"] for result in found) == ["a1", "a2", "c1"] and "fields" not in found[0]
    assert results(model, "--candidates", path, stdin='{"context": "b1", "where": {"tenant": "a"}}\n') == [[]]
    polyenc("index", model, path, "--out", tmp_path / "index")
    assert "--fields" in refusal("rank", model, "--index", tmp_path / "index", "--where", "tenant=a")


def test_a_named_field_is_not_taken_for_a_label():
    rows = [
        {"question": text, "answer": f"{name} {text}", "tenant": name}
        for text in REPLIES[:9]
        for name in ("acme", "beta")
    ]
    with pytest.raises(UserError, match="may say which rows are right"):
        api.read_candidates(rows)
    assert len(api.read_candidates(rows, fields="tenant")) == 18


def test_a_reranker_reads_what_the_first_stage_matched_and_evaluate_shows_both(model, cross, tmp_path):
    rows = [{"question": f"ask {text}", "answer": f"answer {number % 4}"} for number, text in enumerate(REPLIES[:12])]
    faq = write_lines(tmp_path / "faq.jsonl", [*rows, {"question": "a code", "answer": LONG}])
    first, second, questions = Ranker.load(model), Ranker.load(cross), ["what is err40412", *REPLIES[20:26]]
    index, expected = first.index(api.read_candidates(faq)), []
    for question in questions:
        found = first.rank(question, index, 3)
        scores = {r.text: max(second.score(question, [r.passage or r.text, r.question])) for r in found}
        reranked = first.rank(question, index, 3, rerank=second, rerank_top=3)
        assert {r.text: r.score for r in reranked} == pytest.approx(scores, abs=1e-4)
        expected.append((found[0].text, reranked[0].text, reranked[0].score))
    task = write_lines(
        tmp_path / "task", [{"context": q, "response": e[1]} for q, e in zip(questions, expected, strict=True)]
    )
    words = "evaluate", model, "--data", task, "--candidates", faq, "--rerank", cross, "--rerank-top", 3
    found = json.loads(polyenc(*words, "--json", "--rankings", tmp_path / "rankings").out)
    assert found["reranked"]["recall@1"] == 1 > found["recall@1"] == np.mean([a == b for a, b, _ in expected])
    best = [json.loads(line)["results"][0]["score"] for line in (tmp_path / "rankings").read_text().splitlines()]
    assert best == pytest.approx([score for *_, score in expected], abs=1e-4)
