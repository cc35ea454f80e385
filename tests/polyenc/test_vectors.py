"""A ranker's vectors give its scores by the published formulas."""

import json
import shutil

import numpy as np
import pytest
import torch

from polyenc import Ranker, UserError
from tests.finetune import paper
from tests.finetune.test_ranker import CONTEXTS, REPLIES, plain_scores


def attention_scores(ranker):
    candidates = torch.from_numpy(ranker.encode_candidates(REPLIES))
    return [
        paper.second_attention(torch.from_numpy(vectors), candidates) for vectors in ranker.encode_contexts(CONTEXTS)
    ]


@pytest.mark.parametrize(("arch", "vectors"), [("bi", 1), ("poly", 64)])
def test_the_vectors_give_the_papers_scores(trained, arch, vectors):
    ranker = Ranker.load(trained(arch))
    assert np.allclose(attention_scores(ranker), plain_scores(trained(arch)), atol=1e-4)
    encoded = ranker.encode_contexts(["we like cats", "good soup", "old trains"])
    assert (encoded.shape, encoded.dtype) == ((3, vectors, 128), np.float32)
    assert np.allclose(encoded[0], ranker.encode_contexts([["we like cats"]])[0], atol=1e-5)
    assert ranker.encode_candidates(["cats", "dogs", "cats"]).shape == (3, 128)


def test_a_late_interaction_models_token_vectors_give_its_scores(trained):
    ranker = Ranker.load(trained("late"))
    contexts, candidates = ranker.encode_contexts(CONTEXTS), ranker.encode_candidates(REPLIES)
    scores = [[(candidate @ context.T).max(1).sum() for candidate in candidates] for context in contexts]
    assert np.allclose(scores, plain_scores(trained("late")), atol=1e-2)  # Candidates are rounded to fp16.
    assert ranker.encode_candidates(["cats", "dogs"]).shape == (2,)


def test_a_short_context_has_only_its_own_vectors(trained, tmp_path):
    shutil.copytree(trained("bi") / "model", tmp_path / "model")
    description = json.loads((tmp_path / "model/polyenc.json").read_text())
    description["design"] |= {"arch": "poly", "code_kind": "first", "codes": 16}
    (tmp_path / "model/polyenc.json").write_text(json.dumps(description))
    ranker = Ranker.load(tmp_path / "model")
    short, long = ranker.encode_contexts(CONTEXTS)
    assert len(short) < len(long) == 16
    assert np.allclose(attention_scores(ranker), plain_scores(tmp_path), atol=1e-4)


def test_what_has_no_vectors_is_refused(trained):
    ranker, cross = Ranker.load(trained("poly")), Ranker.load(trained("cross"))
    for wrong in ("one text", [], None, [""]):
        for encode in (ranker.encode_contexts, ranker.encode_candidates):
            with pytest.raises(UserError):
                encode(wrong)
    for encode in (cross.encode_contexts, cross.encode_candidates):
        with pytest.raises(UserError, match="no vectors"):
            encode(["cats"])
