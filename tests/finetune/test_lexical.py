"""The lexical part of a score: its formula, its fit, and that every way of ranking gives the same."""

import json
import math
import random
from dataclasses import replace

import bm25s
import numpy as np
import pytest

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.evaluation import mining
from finetune.evaluation.scoring import ModelScorer, Scores
from finetune.model.heads import HEADS
from finetune.search import clusters, token_clusters
from finetune.search.lexical import Query, count_terms
from finetune.search.terms import Bags
from finetune.sources import load_model
from finetune.training.score_weights import counted_lexicon, fit_weights
from polyenc import Index, Ranker
from shards.tokenizer import TextTokenizer
from tests.corpora import topic_pairs, write_lines
from tests.finetune.random_rankers import save_ranker
from tests.processes import polyenc

REPLIES = list(dict.fromkeys(row["response"] for row in topic_pairs(60, seed=5)))
LONG = " ".join([*REPLIES[:12], "the code is err40412", *REPLIES[12:20]])
CONTEXTS = [["we like cats"], ["i see the old trains", "what is err40412", "some good soup"]]
LEXICON = replace(count_terms(REPLIES, 7), weights=(0.5, 30, 0.2, 20))


def hybrid(folder, tokenizer, arch, **answers):
    """Random towers, with passages and a lexical part."""
    answers = {"lexicon": vars(LEXICON), "passages": True, **answers}
    return save_ranker(folder / arch, tokenizer, arch, shared_tower=True, stored={"answers": answers})


@pytest.fixture(scope="module")
def tokenizer(small_shards):
    return TextTokenizer.read(small_shards / "tokenizer")


def test_with_its_first_weight_alone_it_is_bm25():
    rng = random.Random(0)
    documents = [rng.choices(["cat", "dog", "rain", "map", "old", "new", "x1"], k=rng.randint(1, 9)) for _ in range(80)]
    texts, reference = list(map(" ".join, documents)), bm25s.BM25(k1=1.2, b=0.75)
    reference.index(documents, show_progress=False)
    lexicon = replace(count_terms(texts, np.mean(list(map(len, documents)))), weights=(1, 0, 0, 0))
    query, bags = Query.of(lexicon, ["an earlier map", "Cats, DOG!"]), Bags.of(texts)
    expected = reference.get_scores(["cat", "dog"]) * 2.2 / math.log(81)  # Lucene leaves out the constant k1 + 1.
    assert query.scores(bags) == pytest.approx(expected, rel=2e-3)
    assert query.scores(bags, few := np.array([7, 3, -1])) == pytest.approx(expected[few], rel=2e-3)


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("我的快递到哪里了", "快递明天送到", "这件衣服有红色"),
        ("パスワードを忘れました", "パスワードの再設定", "配送について"),
        ("พัสดุอยู่ที่ไหน", "พัสดุจะถึงพรุ่งนี้", "ขอบคุณครับ"),
        ("배송은 언제 오나요", "배송이 내일 시작됩니다", "환불 안내입니다"),
        ("मेरी किताब कहाँ है", "किताब कल आएगी", "काम की बात"),
        ("ＷＩＦＩ deliveries", "wifi is delivered", "a card"),
    ],
)
def test_shared_words_are_found_in_any_script(question, right, wrong):
    scores = Query.of(LEXICON, [question]).scores(Bags.of([right, wrong]))
    assert scores[0] > 2 * scores[1] >= 0


@pytest.mark.parametrize("arch", HEADS)
def test_every_way_of_ranking_gives_the_same_score(tokenizer, tmp_path, arch):
    ranker, texts = Ranker.load(model := hybrid(tmp_path, tokenizer, arch)), [*REPLIES[:20], LONG]
    neural = Ranker(replace(ranker._stored, answers=replace(ranker._stored.answers, lexicon=None, passages=False)))
    (passages,), sparse = ranker.passages([LONG]), ranker.sparse_candidates(texts)
    expected = np.array(neural.score(CONTEXTS, texts))
    expected[:, -1] = np.max(neural.score(CONTEXTS, passages), 1)
    for row, query in zip(expected, ranker.sparse_contexts(CONTEXTS), strict=True):
        row += [sum(weight * terms.get(term, 0) for term, weight in query.items()) for terms in sparse]
    assert np.allclose(ranker.score(CONTEXTS, texts), expected, atol=1e-3)
    assert ranker.score(CONTEXTS[1], [LONG]) == pytest.approx([expected[1, -1]], abs=1e-3)  # Whatever shares its batch.

    ranker.index(texts).save(tmp_path / "index")
    for top in (3, 99):
        for results, row in zip(ranker.rank(CONTEXTS, Index.open(tmp_path / "index"), top), expected, strict=True):
            assert [result.id for result in results] == (-row).argsort()[:top].tolist()
            assert [result.score for result in results] == pytest.approx(np.sort(row)[::-1][:top], abs=1e-2)
    found = ranker.rank("err40412", texts, 2)
    assert found[0].text == LONG and "err40412" in found[0].passage and found[1].passage is None

    task = EvaluationSet(ExampleSet.of(Example(turns, texts[:1], texts[1:]) for turns in CONTEXTS))
    assert np.allclose([example.scores for example in ModelScorer(load_model(model))(task)], expected, atol=1e-3)


@pytest.mark.parametrize("arch", ["bi", "late"])
def test_approximate_search_finds_what_only_a_rare_word_matches(tokenizer, tmp_path, monkeypatch, arch):
    monkeypatch.setattr(clusters, "_FEWEST_CANDIDATES", 0)
    monkeypatch.setattr(clusters, "_FEWEST_PROPOSALS", 0)
    monkeypatch.setattr(token_clusters, "_FEWEST_PROPOSALS", 0)
    ranker = Ranker.load(hybrid(tmp_path, tokenizer, arch))
    texts = [f"{REPLIES[row % 50]} order{row}" for row in range(900)]
    index, asked = ranker.index(texts, approximate=True), [[f"order{row}"] for row in range(0, 900, 45)]
    found, exact = (ranker.rank(asked, index, 1, search_share=share) for share in (0.1, 1))
    assert [result.id for (result,) in found] == list(range(0, 900, 45))
    assert [result.score for (result,) in found] == pytest.approx([result.score for (result,) in exact], abs=1e-3)


def test_mine_drops_what_scores_nearly_as_high_as_the_right_answer(tokenizer, tmp_path):
    model, rows = hybrid(tmp_path, tokenizer, "turns"), list(topic_pairs(60, 6))
    ranker, texts = Ranker.load(model), list(dict.fromkeys(row["response"] for row in rows))
    polyenc("mine", model, "--data", write_lines(tmp_path / "in", rows), "--negatives", 2, "--out", tmp_path / "out")
    for row, line in zip(rows, (tmp_path / "out").read_text().splitlines(), strict=True):
        scores = dict(zip(texts, ranker.score(row["context"], texts), strict=True))
        ceiling = scores[row["response"]] - 0.05 * abs(scores[row["response"]])
        expected = sorted((text for text in texts if scores[text] < ceiling), key=scores.get, reverse=True)[:2]
        assert [text for text in json.loads(line).get("candidates", []) if text != row["response"]] == expected
    outside = ExampleSet.of([Example(["cats"], ["cats"])], texts)  # Its right answer is not in the pool.
    (example,) = mining.with_hard_negatives(load_model(model), outside, 3, 0, 0.05)
    assert max(ranker.score("cats", example.negatives)) < ranker.score("cats", ["cats"])[0]


@pytest.mark.parametrize("helps", [True, False])
def test_its_weights_are_fitted_and_are_zero_where_it_does_not_help(tokenizer, tmp_path, helps):
    rng, rows = np.random.default_rng(0), list(topic_pairs(400, 2))
    contexts = [row["context"] for row in (rows if helps else rows[::-1])]
    task = EvaluationSet(
        ExampleSet.of(Example(turns, [row["response"]]) for turns, row in zip(contexts, rows, strict=True))
    )
    neural = [Scores(row, task.candidates(row), rng.normal(size=20) + np.eye(20)[0]) for row in task.rows]
    scorer = ModelScorer(load_model(save_ranker(tmp_path, tokenizer, "bi")))
    answers = fit_weights(scorer, neural, task, counted_lexicon(task.examples, scorer, task))
    assert (answers.lexicon is not None) == helps
    scorer.stored = replace(scorer.stored, answers=answers)
    hits = np.mean([example.scores.argmax() == 0 for example in scorer.with_lexical(neural, task)])
    assert hits > 0.6 if helps else hits == np.mean([example.scores.argmax() == 0 for example in neural])
