"""Every encoder and head, search and the doctor, on one GPU."""

import json
import re
import subprocess

import pytest

from finetune.model.heads import HEADS
from polyenc_core.processes import polyenc_command
from pretrain.model.encoders import ENCODERS, encoder_for
from tests.corpora import write_lines
from tests.cuda.null_gpu import count
from tests.cuda.runs import card, finetuning, on_null_gpu, watched_in_turn
from tests.processes import TIME_LIMIT

# ELECTRA has no row, and so runs padded through torch's own attention.
KINDS = [*ENCODERS, "electra"]


def assert_sound(run, kind):
    is_packed = encoder_for({"model_type": kind}).packing is not None
    launches = [line for step in run.steps for line in step]
    assert (run.misaligned, run.late_graphs, run.compiled_layers > 0) == ([], 0, is_packed), (kind, run.err)
    assert any("flash_bwd" in line for line in launches) == any("triton_" in line for line in launches) == is_packed
    assert "not used" not in run.err


def test_every_encoder_trains(tmp_path, random_encoder, uneven_shards, task_files):
    commands = {}
    for kind in KINDS:
        commands[kind] = finetuning(task_files, random_encoder(kind), tmp_path / kind, "bi")
        if encoder_for({"model_type": kind}).pretraining:
            commands[kind] = ["pretrain", "--data", uneven_shards, "--init", random_encoder(kind), "--steps", 4]
            commands[kind] += ["--out", tmp_path / kind]
    commands["roberta"] += ["--data", uneven_shards, "--set", "anchor=10", "--log-steps", 2]
    for kind, run in on_null_gpu(watched_in_turn, commands)[0].items():
        assert_sound(run, kind)


def test_every_head_trains_and_searches(tmp_path, random_encoder, task_files):
    replies = write_lines(tmp_path / "replies.jsonl", ({"text": f"reply number {n}"} for n in range(300)))
    commands = {}
    for head, row in HEADS.items():
        model = tmp_path / head
        commands[head] = finetuning(task_files, random_encoder("bert"), model, head)
        commands[head, "evaluate"] = ["evaluate", model, "--data", task_files[1], "--json"]
        commands[head, "rank"] = ["rank", model, "--candidates", replies]
        if not row.reads_pairs:
            for name, flags in (("exact", []), ("approximate", ["--approximate"])):
                commands[head, name] = ["index", model, replies, "--out", tmp_path / f"{head}-{name}", *flags]
                commands[head, name, "rank"] = ["rank", model, "--index", tmp_path / f"{head}-{name}"]
    (runs,) = on_null_gpu(watched_in_turn, commands, True)
    for head in HEADS:
        assert_sound(runs[head], "bert")
        assert "recall@1" in json.loads(runs[head, "evaluate"].out)
    for name, run in runs.items():
        if name[-1] == "rank":
            assert json.loads(run.out)["results"] and count("launch", run.rest), name


def test_the_doctor_runs_to_its_end_and_notices_that_nothing_is_computed(tmp_path):
    words = ["doctor", str(tmp_path), "--train", "--set", "size=tiny", "--set", "steps=4"]
    ended = subprocess.run(polyenc_command(words), env=card(), capture_output=True, text=True, timeout=2 * TIME_LIMIT)
    assert ended.returncode == 2 and "differ from the CPU's" in ended.stderr, ended.stderr
    assert re.search(r"flash attention +on\ncompiled layers +on", ended.stdout)


@pytest.mark.parametrize(("description", "cause"), [({"sm": 70}, "V100, sm_70"), ({"driver": 12040}, "too old")])
def test_an_unusable_gpu_gets_its_cure_from_every_command(description, cause, tmp_path, random_encoder, uneven_shards):
    pretrain, model = ["pretrain", "--data", uneven_shards, "--out", tmp_path / "run"], random_encoder("bert")
    candidates = ["--candidates", write_lines(tmp_path / "texts.jsonl", [{"text": "hello"}])]
    commands = [
        [*pretrain, "--dry-run"],
        pretrain,
        ["doctor", tmp_path],
        ["demo", "--out", tmp_path / "demo"],
        ["rank", model, *candidates],
    ]
    for name, run in on_null_gpu(watched_in_turn, dict(enumerate(commands)), True, 2, **description)[0].items():
        assert re.search(f"error: .*{cause}.*CUDA 12.6", run.err), (commands[name], run.err)
    assert [path.name for path in tmp_path.iterdir()] == ["texts.jsonl"]
