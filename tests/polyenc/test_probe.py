"""`pretrain --probe`, and ranking with an encoder that was never fine-tuned."""

import json
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModel, AutoTokenizer

from polyenc import Ranker, UserError
from tests.corpora import write_conversations
from tests.pretrain.runs import assert_identical, logged, run_all, settings
from tests.processes import polyenc, refusal

CONTEXT, REPLIES = "we like the cats", ["i see many cats", "old trains here today", "good"]
PROBE = "validation.jsonl"


def outputs(folder, texts):
    """Of Hugging Face's classes, one text at a time."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    with torch.no_grad():
        return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]


def cosines(folder, texts, pool=lambda rows: rows.mean(0)):
    """Of the first text with each of the others."""
    context, *candidates = map(pool, outputs(folder, texts))
    return [torch.cosine_similarity(context, candidate, dim=0).item() for candidate in candidates]


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.fixture
def encoder(small_encoder, tmp_path):
    return shutil.copytree(small_encoder, tmp_path / "encoder", ignore=shutil.ignore_patterns("polyenc.json"))


def test_the_probe_on_zero_3_gives_the_metric_of_evaluate_and_changes_no_weight(tmp_path, small_shards, task_files):
    keys = settings(objectives="contrastive", steps=2, zero_stage=3, valid_steps=1, dropout=0.1, micro_batch_tokens=999)
    probed, bare, task = tmp_path / "probed", tmp_path / "bare", task_files[1]
    words = ["pretrain", "--data", small_shards, "--size", "tiny", *keys, "--out"]
    run_all(2, [[*words, probed, "--probe", task], [*words, bare]])
    assert_identical(probed, bare, 2)
    figures = json.loads(polyenc("evaluate", probed, "--data", task, "--json").out)
    recalls = logged(probed, "probe_recall@1", PROBE)
    assert len(recalls) == 3 and recalls[-1] == figures["recall@1"]
    assert logged(probed, "probe_bm25_recall@1", PROBE) == [figures["baselines"]["bm25"]["recall@1"]] * 3
    events = EventAccumulator(str(probed / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("valid/probe_recall@1")] == pytest.approx(recalls)
    assert "no task of its own" in refusal("evaluate", probed)


def test_the_probe_needs_no_held_out_pairs_and_a_bad_one_is_refused(tmp_path, small_shards, task_files):
    text, shards, run = write_conversations(tmp_path / "chats.jsonl", 20), tmp_path / "shards", tmp_path / "run"
    polyenc("shard", text, "--tokenizer", small_shards, "--max-tokens", 48, "--set", "valid_share=0", "--out", shards)
    words = ["pretrain", "--data", shards, "--size", "tiny", *settings(steps=1, valid_steps=1), "--out", run, "--probe"]
    (tmp_path / "one.csv").write_text("question,answer\nhi,hello\n")
    assert "only one distinct response" in refusal(*words, tmp_path / "one.csv")
    assert "--probe" in refusal(*words, tmp_path / "absent.csv") and not run.exists()
    polyenc(*words, task_files[1])
    assert logged(run, "loss", PROBE) == [None, None] and None not in logged(run, "probe_recall@1", PROBE)


def test_a_pretrained_run_ranks_by_the_cosine_of_mean_outputs(small_encoder, trained, tmp_path):
    ranker, expected = Ranker.load(small_encoder.parent), cosines(small_encoder, [CONTEXT, *REPLIES])
    assert ranker.score(CONTEXT, REPLIES) == pytest.approx(expected, abs=1e-5)
    index = ranker.index(REPLIES)
    results = Ranker.load(small_encoder).rank(CONTEXT, index)
    assert [result.id for result in results] == np.argsort(expected)[::-1].tolist()
    with pytest.raises(UserError, match="another model"):
        Ranker.load(trained("bi")).rank(CONTEXT, index)


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda rows: rows[0]),
        ({"pooling_mode": "max"}, lambda rows: rows.amax(0)),
    ],
)
def test_an_encoder_keeps_its_own_pooling_prompts_and_length(config, pool, encoder):
    write_json(encoder / "1_Pooling/config.json", config)
    write_json(encoder / "config_sentence_transformers.json", {"prompts": {"query": "you ", "passage": "i see "}})
    write_json(encoder / "sentence_bert_config.json", {"max_seq_length": 6})
    expected = cosines(encoder, ["you like the cats", "i see i see", "i see old trains", "i see good"], pool)
    ranker = Ranker.load(encoder)  # A longer candidate has further passages, which its vector leaves out.
    assert ranker.encode_candidates(REPLIES) @ ranker.encode_contexts([CONTEXT])[0, 0] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("1_LSTM/config.json", {}, "its LSTM module"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "its pooling by median"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "its manhattan similarity"),
        ("config.json", {"architectures": ["GPT2LMHeadModel"]}, "writes text"),
    ],
)
def test_a_part_that_a_cosine_would_leave_out_is_refused(name, content, message, encoder):
    write_json(encoder / name, content)
    with pytest.raises(UserError, match=message):
        Ranker.load(encoder)
