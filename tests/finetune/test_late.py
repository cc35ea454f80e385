"""Token vectors in an index: storing, updating, and both kinds of search, against MaxSim written plainly."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from finetune.model import vectors
from finetune.model.heads import HEADS
from finetune.model.heads.head import ContextVectors
from finetune.model.vectors import CandidateVectors
from finetune.search import indexing
from finetune.search import scoring as exact
from finetune.search.token_clusters import TokenClusters
from finetune.sources import load_model
from polyenc import Index, Ranker, UserError
from pretrain.engine.saving.run_folder import read_log
from tests.finetune.test_ranker import CONTEXTS, REPLIES, index_of, is_mapped, plain_scores
from tests.processes import refusal

LATE = HEADS["late"].scoring


def made_up(count):
    """Contexts of three lengths, candidates whose tokens are noisy copies of 200 words, and their plain scores."""
    torch.manual_seed(0)
    words = torch.randn(200, 16)

    def text(length):
        return normalize(words[torch.randint(200, (length,))] + 0.2 * torch.randn(length, 16))

    candidates = [(torch.randn(n, 1).softmax(0) * text(n)).half() for n in torch.randint(1, 9, (count,)).tolist()]
    contexts, counts = torch.stack([text(12) for _ in range(3)]), torch.tensor([12, 1, 5])
    plain = [
        [(own.float() @ context[:n].T).amax(1).sum() for own in candidates]
        for context, n in zip(contexts, counts, strict=True)
    ]
    stored = CandidateVectors.of(torch.cat(candidates), np.array(list(map(len, candidates))))
    return ContextVectors(contexts, counts), stored, torch.tensor(plain)


def test_both_searches_find_the_plain_best(monkeypatch, tmp_path):
    monkeypatch.setattr(exact, "_BLOCK_FLOATS", {"cpu": 20_000})
    monkeypatch.setattr(vectors, "_BLOCK_TOKENS", {"cpu": 501})
    contexts, stored, plain = made_up(3000)
    index_of(stored, TokenClusters.of(stored)).save(tmp_path)
    index, scored = Index.open(tmp_path), []
    assert is_mapped(index)
    take = CandidateVectors.take
    monkeypatch.setattr(CandidateVectors, "take", lambda own, rows: scored.append(len(rows)) or take(own, rows))
    for top, fraction in ((10, 1), (10, 0.2), (3000, 0.2)):
        found = index.search(LATE, contexts, top, fraction)
        assert torch.allclose(found.scores, plain.topk(top).values, atol=1e-5)
        assert torch.allclose(plain.gather(1, found.rows), found.scores, atol=1e-5)
    assert scored == [600] * 3


def test_a_candidates_spread_is_what_the_centres_miss():
    _, stored, _ = made_up(300)
    clusters, rows = TokenClusters.of(stored), stored.rows.float()
    centroids = torch.from_numpy(clusters.centroids)
    centres = centroids[(rows @ centroids.T).argmax(1)]
    missed = rows - (rows * centres).sum(1, keepdim=True) * centres
    assert np.allclose(clusters.spreads, [own.norm() for own in missed.split(stored.lengths.tolist())], atol=1e-3)


def test_a_rare_word_is_found_though_its_centre_scores_no_more_than_the_others():
    rows = np.float32([[1, 0]] * 999 + [[0.6, 0.7]])
    stored, context = (
        CandidateVectors(torch.from_numpy(rows), np.arange(1001)),
        ContextVectors(torch.tensor([[[0.6, 0.8]]]), torch.tensor([1])),
    )
    clusters = TokenClusters(rows[:1], np.zeros(1000, np.int32), np.hypot(*rows.T), rows[:, 1].copy())
    assert index_of(stored, clusters).search(LATE, context, 1, 0.01).rows.tolist() == [[999]]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("vectors", lambda array: array * np.nan),
        ("vectors", lambda array: array.view(np.int16)),
        ("vectors.bounds", lambda array: array + 1),
        ("vectors.bounds", lambda array: array[[0, 2, 1, *range(3, len(array))]]),
        ("nearest", lambda array: array + 1000),
        ("nearest", lambda array: array - 1),
        ("norms", lambda array: array * np.nan),
        ("spreads", lambda array: array * np.nan),
        ("centroids", lambda array: array.T.copy()),
    ],
)
def test_damage_that_keeps_a_files_size_is_named(tmp_path, name, damage):
    contexts, stored, _ = made_up(30)
    index_of(stored, TokenClusters.of(stored)).save(tmp_path)
    np.save(tmp_path / f"{name}.npy", damage(np.load(tmp_path / f"{name}.npy")))
    with pytest.raises(UserError, match="damaged"):
        Index.open(tmp_path).search(LATE, contexts, 3)


def test_an_interrupted_update_encodes_each_new_text_once(trained, tmp_path, monkeypatch):
    stored, encode, calls = load_model(trained("late")), indexing.encode_texts, []

    def interrupted_once(stored, texts):
        calls.append(texts)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return encode(stored, texts)

    out, kept = tmp_path / "index", REPLIES[5:20:2]
    indexing.write_index(stored, dict(enumerate(["gone", *reversed(kept)])), out, False, False)
    monkeypatch.setattr(indexing, "BLOCK", 7)
    monkeypatch.setattr(indexing, "encode_texts", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        indexing.write_index(stored, dict(enumerate(REPLIES)), out, True, False)
    assert len(Index.open(out)) == 1 + len(kept)
    indexing.write_index(stored, dict(enumerate(REPLIES)), out, True, False)
    del calls[1]
    assert [text for texts in calls for text in texts] == [text for text in REPLIES if text not in kept]
    found = Ranker(stored).rank(CONTEXTS, Index.open(out), top=len(REPLIES))
    scores = [[result.score for result in sorted(results, key=lambda result: result.id)] for results in found]
    assert np.allclose(scores, plain_scores(trained("late")), atol=0.01)


def test_the_vectors_for_other_programs_give_the_scores(trained):
    ranker = Ranker.load(trained("late"))
    candidates = ranker.encode_candidates(REPLIES)
    scores = [[(own @ context.T).max(1).sum() for own in candidates] for context in ranker.encode_contexts(CONTEXTS)]
    assert np.allclose(scores, plain_scores(trained("late")), atol=0.01)


def test_it_learns_with_one_tower_and_refuses_keys_that_it_would_ignore(trained, task_files, small_encoder, tmp_path):
    first, last = read_log(trained("late") / "validation.jsonl")
    assert last["loss"] < first["loss"] - 0.3 and last["mrr"] > first["mrr"]
    assert not (trained("late") / "model/candidate").exists()
    command = ["finetune", "--train", task_files[0], "--init", small_encoder, "--out", tmp_path / "run"]
    assert "no use for reduction" in refusal(*command, "--arch", "late", "--set", "reduction=first")
    assert "no use for token_width" in refusal(*command, "--arch", "bi", "--set", "token_width=8")
