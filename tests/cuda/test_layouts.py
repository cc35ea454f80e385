"""ZeRO on two ranks, older GPUs, and what fits in a card's memory."""

import os
import random

from tests.corpora import WORDS, write_lines
from tests.cuda.null_gpu import count
from tests.cuda.runs import finetuning, layer_launches, on_null_gpu, watched, watched_in_turn
from tests.processes import polyenc

NCCL_FLOAT32 = "type 7"


def dialogue(shards, out, size, *flags):
    batch = "--global-batch-tokens", {"tiny": 4096, "base": 65_536}[size]
    return ["pretrain", "dialogue", "--data", shards, "--size", size, *batch, "--out", out, *flags]


def test_two_ranks_make_the_same_collectives_at_every_stage(tmp_path, uneven_shards, random_encoder, task_files):
    commands = {}
    for stage, head, kind in ((1, "late", "bert"), (2, "cross", "bert"), (3, "poly", "mpnet")):
        layout = ["--zero-stage", stage, "--nproc", 2, "--set"]
        commands[stage, "pretrain"] = dialogue(uneven_shards, tmp_path / str(stage), "tiny", "--steps", 4, *layout)
        commands[stage, "pretrain"].append("micro_batch_tokens=1050")  # About half of a rank's batch.
        commands[stage, head] = finetuning(task_files, random_encoder(kind), tmp_path / head, head, *layout)
        commands[stage, head].append("micro_batch_tokens=300")
    first, second = on_null_gpu(watched_in_turn, commands, True, ranks=2)
    for name in commands:
        assert first[name].collectives == second[name].collectives, name
        for run in (first[name], second[name]):
            assert (run.misaligned, run.late_graphs, run.compiled_layers > 0) == ([], 0, name[0] < 3), name
        sums = [line for step in first[name].steps for line in step if line.startswith("nccl") and "Reduce" in line]
        assert max(sums, key=lambda line: int(line.split()[2])).endswith(NCCL_FLOAT32), name


def launches_and_run(words):
    return layer_launches("fp16", modes=[False]), watched(words)


def test_a_gpu_without_flash_attention_takes_at_most_twice_the_launches(tmp_path, uneven_shards):
    words = dialogue(uneven_shards, tmp_path, "tiny", "--steps", 5, "--dropout", 0.1)
    ((without, run),) = on_null_gpu(launches_and_run, words, sm=75)
    (with_flash,) = on_null_gpu(layer_launches, "fp16", [False])
    assert all(without[name] <= 2 * with_flash[name] for name in with_flash), (without, with_flash)
    assert run.compiled_layers and not run.late_graphs and "not used" not in run.err
    assert count("launch", run.steps[-1]) and any("fmha_cutlassB" in line for line in run.steps[-1])


def on_cards(commands):
    runs = {}
    for (name, gib), words in commands.items():
        os.environ["NULL_GPU_GIB"] = str(gib)
        runs[name, gib] = watched(words)
    return runs


def test_the_fitted_micro_batch_fits_uneven_texts(tmp_path, uneven_shards, random_encoder):
    rng, commands = random.Random(0), {}
    lengths = [400 if number % 128 == 0 else rng.choice([3, 5, 8, 40]) for number in range(4096)]
    rows = (
        {"context": " ".join(rng.choices(WORDS, k=n)), "response": " ".join(rng.choices(WORDS, k=8))} for n in lengths
    )
    task = write_lines(tmp_path / "task.jsonl", rows)
    files = task, write_lines(tmp_path / "valid.jsonl", ({"context": word, "response": word} for word in WORDS))
    scale = ["--set", "output_scale=0.1"]  # Finding it takes base-size passes on the CPU.
    for gib, stage, head in ((16, 3, "late"), (24, 1, "poly"), (80, 2, "bi")):
        flags = ["--zero-stage", stage, "--steps", 3]
        batch = ["--global-batch-tokens", 5000 * gib]
        commands["dialogue", gib] = dialogue(uneven_shards, tmp_path / f"dialogue-{gib}", "base", *flags, *batch)
        start, batch = random_encoder("mpnet", 12, 768), ["--global-batch-size", 32 * gib]
        commands["padded", gib] = finetuning(files, start, tmp_path / f"padded-{gib}", head, *flags, *batch, *scale)
    start, batch = random_encoder("bert", 12, 768), ["--global-batch-size", 2048]
    commands["packed", 16] = finetuning(files, start, tmp_path / "packed", "poly", *batch, *scale)
    for (name, gib), run in on_null_gpu(on_cards, commands)[0].items():
        # None ran out of memory, and yet each batch was large enough to need much of it.
        assert 0.4 * gib < run.peak_bytes / 2**30 < gib, (name, gib, run.micro_batch_tokens)


def test_the_main_job_at_base_size_on_the_reddit_sample(tmp_path, samples):
    shards, run, ranker, task = tmp_path / "shards", tmp_path / "run", tmp_path / "ranker", samples / "ubuntu-v2"
    polyenc("shard", samples / "reddit", "--out", shards)
    commands = {
        "pretrain": dialogue(shards, run, "base", "--keep-checkpoints", 1, "--steps", 3),
        "resume": dialogue(shards, run, "base", "--keep-checkpoints", 1, "--steps", 5),
        "finetune": [
            "finetune",
            "--train",
            task / "train.csv",
            "--init",
            run,
            "--out",
            ranker,
            "--steps",
            3,
            "--set",
            "output_scale=0.1",
        ],
        "evaluate": ["evaluate", ranker, "--data", task / "valid.csv"],
    }
    (runs,) = on_null_gpu(watched_in_turn, commands, True, sm=80, gib=40)
    assert "from step 3" in runs["resume"].err and "BM25" in runs["evaluate"].out
    for name in ("pretrain", "resume", "finetune"):
        assert runs[name].compiled_layers and not runs[name].late_graphs and not runs[name].misaligned
        assert any("flash_bwd" in line for line in runs[name].steps[-1])
    assert max(count("launch", step) for step in runs["pretrain"].steps) <= 1500
