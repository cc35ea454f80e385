"""`polyenc finetune` as users run it."""

import json
import os
import random
import re
import signal
import subprocess
import time

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel

from finetune.config import FinetuneConfig
from finetune.data.splitting import TaskData, TrainingFile
from finetune.plan import given_values, plan_finetuning
from polyenc import Ranker
from pretrain.engine.saving.run_folder import RunFolder, read_log
from shards.tokenizer import TextTokenizer
from tests.corpora import topic_pairs, write_conversations, write_lines
from tests.finetune import paper
from tests.pretrain.test_encoder import OWN_KEYS
from tests.processes import ONLY_NEURAL, polyenc, refusal, start_polyenc


def weights(run):
    files = sorted((run / "model").rglob("*.safetensors"))
    return {f"{path.parent.name}.{name}": value for path in files for name, value in load_file(path).items()}


def test_a_poly_encoder_learns_the_task(trained):
    first, *_, last = read_log(trained("poly") / "validation.jsonl")
    assert last["recall@1"] > max(0.4, first["recall@1"] + 0.1)
    assert not torch.equal(
        *(weights(trained("poly"))[f"{side}.encoder.layer.0.output.dense.weight"] for side in ("context", "candidate"))
    )


@pytest.mark.slow
def test_plateau_best_model_and_early_stopping_survive_a_kill(tmp_path, small_encoder, task_files):
    # Validation responses are random, so its loss stalls and its R@1 stops improving.
    rows = list(topic_pairs(30, 2))
    noise = write_lines(
        tmp_path / "noise.jsonl",
        (
            {**row, "response": other["response"]}
            for row, other in zip(rows, random.Random(0).sample(rows, 30), strict=True)
        ),
    )
    command = [
        "finetune", "--train", task_files[0], "--valid", noise, "--init", small_encoder, "--codes", 4, "--steps", 200,
        "--global-batch-size", 12, "--max-context-tokens", 16, "--log-steps", 1, "--save-steps", 3,
        "--set", "schedule=plateau", "--set", "warmup_steps=2", "--set", "valid_epochs=0.04", "--set", "patience=5",
        "--set", "micro_batch_tokens=150", "--set", "optimizer=adamax", "--keep-checkpoints", 1,
    ]  # fmt: skip
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    ended = polyenc(*command, "--out", whole)
    assert "stopped improving" in ended.err
    assert all(name in ended.out for name in ("untrained", "BM25", "chance"))
    with start_polyenc(*command, "--out", broken) as (child,):
        while len(list(read_log(broken / "metrics.jsonl"))) < 8:
            assert child.process.is_alive(), child.read("err")
            time.sleep(0.01)
        os.kill(child.pid, signal.SIGKILL)
    assert "Continuing from step" in polyenc(*command, "--out", broken).err
    rates = [[line["lr"] for line in read_log(run / "metrics.jsonl")] for run in (whole, broken)]
    assert rates[0] == rates[1]
    assert rates[0][-1] < 0.5 * max(rates[0])
    validations = list(read_log(broken / "validation.jsonl"))
    assert validations == list(read_log(whole / "validation.jsonl"))
    best = max(validations[1:], key=lambda line: line["recall@1"])
    assert json.loads((broken / "model/polyenc.json").read_text())["step"] == best["step"] == validations[-6]["step"]
    assert all(torch.equal(value, weights(whole)[name]) for name, value in weights(broken).items())
    assert json.loads(polyenc("evaluate", broken, "--json").out)["recall@1"] == pytest.approx(best["recall@1"])
    assert "already finished" in polyenc(*command, "--out", broken).err
    assert "codes: was 4, is now 5" in refusal(*command, "--out", broken, "--codes", 5)
    noise.write_text(noise.read_text() + '{"context": "a", "response": "b"}\n')
    assert "--valid is not what the run began with" in refusal(*command, "--out", broken)


@pytest.mark.slow
def test_a_run_with_frozen_weights_moves_between_ranks_and_stages(tmp_path, small_encoder, task_files):
    command = [
        "finetune", "--train", task_files[0], "--init", small_encoder, "--codes", 4, "--global-batch-size", 8,
        "--log-steps", 1, "--max-context-tokens", 16, "--set", "freeze_embeddings=true", "--set", "schedule=constant",
        "--set", "warmup_steps=0", "--dropout", 0,
    ]  # fmt: skip
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    polyenc(*command, "--out", whole, "--steps", 6)
    polyenc(*command, "--out", moved, "--steps", 3, "--zero-stage", 3, "--set", "micro_batch_tokens=60", ranks=2)
    polyenc(*command, "--out", moved, "--steps", 6, "--zero-stage", 2)
    losses = [[line["loss"] for line in read_log(run / "metrics.jsonl")] for run in (whole, moved)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    polyenc("export", moved, "--step", 6, "--out", tmp_path / "last" / "model")
    start, end = load_file(small_encoder / "model.safetensors"), weights(tmp_path / "last")
    for side in ("context", "candidate"):
        for name, is_frozen in (
            ("embeddings.word_embeddings.weight", True),
            ("encoder.layer.0.output.dense.weight", False),
        ):
            assert torch.equal(end[f"{side}.{name}"], start[f"bert.{name}"]) == is_frozen
    assert len((moved / "valid.jsonl").read_text().splitlines()) == 60


@pytest.mark.parametrize("kind", ["modernbert", "roberta", "distilbert", "mpnet"])
def test_other_encoders_train_and_score_as_their_padded_selves(tmp_path, small_encoder, task_files, kind):
    tokenizer = TextTokenizer.read(small_encoder)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "hidden_dim" if kind == "distilbert" else "intermediate_size": 32,
        **OWN_KEYS.get(kind, {}),
        "pad_token_id": tokenizer.pad_id,
    }
    config = AutoConfig.for_model(kind, vocab_size=tokenizer.size, max_position_embeddings=40, **sizes)
    AutoModel.from_config(config).save_pretrained(tmp_path / "init")
    tokenizer.save(tmp_path / "init")
    (tmp_path / "init/1_Pooling").mkdir()
    (tmp_path / "init/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    run = tmp_path / "run"
    polyenc(
        "finetune",
        "--train",
        task_files[0],
        "--init",
        tmp_path / "init",
        "--out",
        run,
        "--steps",
        2,
        "--global-batch-size",
        8,
        "--set",
        "top_layers=1",
        *("--arch", "poly", "--set", "shared_tower=false", "--set", "code_range=8", *ONLY_NEURAL),
    )
    head_config = json.loads((run / "model/polyenc.json").read_text())["design"]
    assert head_config["reduction"] == "first"
    texts, s = ["we like cats", "you see many old dogs today"], tokenizer.special_tokens.prefix
    sequences = [s + own.tolist() + s for own in tokenizer.encode(texts)]
    towers = [AutoModel.from_pretrained(run / "model" / side).eval() for side in ("context", "candidate")]
    expected = paper.dual_scores(
        towers, load_file(run / "model/head.safetensors"), head_config, sequences[:1], sequences
    )
    assert Ranker.load(run).score(texts[0], texts) == pytest.approx(expected[0].tolist(), abs=1e-4)


@pytest.mark.slow
def test_real_task_from_a_hub_model(tmp_path, samples, bert_tiny):
    files = [
        "--train",
        samples / "ubuntu-v2/train.csv",
        "--valid",
        samples / "ubuntu-v2/valid.csv",
        "--init",
        bert_tiny,
    ]
    ended = polyenc(
        "finetune",
        "ubuntu",
        *files,
        "--out",
        tmp_path / "run",
        "--arch",
        "bi",
        "--steps",
        2,
        "--global-batch-size",
        16,
        "--max-context-tokens",
        32,
    )
    assert "99 examples of 10 candidates" in ended.out
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["optimizer"], config["schedule"], config["epochs"]) == ("adamax", "plateau", None)


@pytest.mark.parametrize("recipe", ["convai2", "dstc7", "ubuntu", "article-search"])
def test_recipes_carry_the_papers_settings(recipe):
    table = {
        "bi": (512 if recipe == "convai2" else 256, 100, 10, "mean"),
        "poly": (256, 100, 8, "mean"),
        "cross": (16, 1000, 12, "first"),
    }
    for arch, expected in table.items():
        config = FinetuneConfig.build(given_values(recipe, {"train": "x", "arch": arch}))
        assert (config.global_batch_size, config.warmup_steps, config.epochs, config.reduction) == expected
        assert (config.optimizer, config.lr, config.clip_norm, config.plateau_factor, config.valid_epochs) == (
            "adamax",
            5e-5,
            0.1,
            0.4,
            0.5,
        )
        assert config.augment == (recipe == "dstc7")


def test_supplied_negatives_are_used_unless_their_format_draws_them_at_random(tmp_path, small_encoder, task_files):
    dialogues = tmp_path / "convai2.txt"
    dialogues.write_text("".join(f"1 hi {n}\tyes {n}\t\tno|yes {n}\n" for n in range(20)))
    for train, arch, used in ((task_files[1], "poly", 4), (dialogues, "poly", 0), (dialogues, "cross", 15)):
        values = {"train": str(train), "init": str(small_encoder), "arch": arch}
        assert plan_finetuning(values, RunFolder(tmp_path / "run")).config.hard_negatives == used


def examples_of(data):
    return [
        [(tuple(e.context), e.responses[0]) for e in map(part.example, range(len(part)))]
        for part in (data.train, data.valid)
    ]


def test_whole_dialogues_are_held_out_and_only_training_ones_augmented(tmp_path):
    dialogues = [[f"{number} {turn}" for turn in range(5)] for number in range(40)]
    talks = write_lines(tmp_path / "talks.jsonl", ({"turns": turns} for turns in dialogues))
    last_turns = write_lines(
        tmp_path / "last.jsonl", ({"context": turns[:-1], "response": turns[-1]} for turns in dialogues)
    )
    for path, augment, held in ((talks, False, 16), (talks, True, 16), (last_turns, True, 4)):
        data = TaskData.split(
            TrainingFile.read(config := FinetuneConfig.build({"train": str(path), "augment": augment})), config
        )
        train, valid = examples_of(data)
        assert (len(train), len(set(train)), len(valid)) == (144, 144, held)
        assert not {context[0] for context, _ in train} & {context[0] for context, _ in valid}
        assert set(data.valid.negatives.lengths) == {19}


def test_mistakes_are_refused_before_anything_is_written(tmp_path, small_encoder, task_files):
    def refused(*arguments):
        message = refusal("finetune", "--init", small_encoder, "--out", tmp_path / "run", *arguments)
        assert not (tmp_path / "run").exists()
        return message

    train, alone = task_files[0], ("--global-batch-size", 1)
    assert "does not exist" in refused("--train", tmp_path / "missing.csv")
    assert "too few for a batch" in refused("--train", write_lines(tmp_path / "two.jsonl", topic_pairs(2)))
    assert "lower --global-batch-size" in refused("--train", train, "--global-batch-size", 1000)
    assert "supplies none" in refused("--train", train, *alone)
    assert "hard_negatives is 0" in refused("--train", task_files[1], *alone, "--set", "hard_negatives=0")
    for arguments in (["--train", task_files[1]], ["--train", train, "--arch", "cross"]):
        polyenc("finetune", "--init", small_encoder, "--out", tmp_path / "run", *arguments, *alone, "--dry-run")
    assert "512 positions" in refused("--train", train, "--max-context-tokens", 511)
    assert "508 together" in refused(
        "--train", train, "--arch", "cross", "--max-context-tokens", 500, "--max-candidate-tokens", 72
    )
    assert "Did you mean 'reduction'" in refused("--train", train, "--set", "reducton=mean")
    assert "one dialogue" in refused("--train", write_lines(tmp_path / "one.jsonl", [{"turns": list("abcdefgh")}]))
    talks = write_conversations(tmp_path / "talks.jsonl", 30)
    plan = polyenc(
        "finetune", "--init", small_encoder, "--out", tmp_path / "run", "--train", talks, "--valid", talks, "--dry-run"
    )
    assert "overlap" in plan.err
    assert "late-interaction model" in plan.out
    assert not (tmp_path / "run").exists()


def test_a_finished_run_says_how_to_drop_its_checkpoints_and_needs_none(tmp_path, small_encoder, task_files):
    run = tmp_path / "my $run"
    command = "finetune", "--train", task_files[1], "--init", small_encoder, "--steps", 2, "--global-batch-size", 4
    advice = re.search(r"need the [\d.]+ MB of checkpoints\. .* with: (.*)", polyenc(*command, "--out", run).err)
    subprocess.run(advice[1], shell=True, check=True)
    assert not (run / "checkpoints").exists()
    assert "already finished" in polyenc(*command, "--out", run).err
    polyenc("export", run, "--out", tmp_path / "exported")
    assert Ranker.load(tmp_path / "exported").score("hi", ["cats"]) == Ranker.load(run).score("hi", ["cats"])
