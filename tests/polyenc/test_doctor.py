import json
import os
import re
from dataclasses import replace

import pytest
import torch

from polyenc.cli import main
from polyenc.doctor import probes
from polyenc.doctor.checks import cautions, faults
from polyenc.doctor.probes import AllReduce, RankFacts
from polyenc.doctor.trial_report import Comparison, Findings, Speed
from pretrain.engine.hardware.speed import remember_speed
from tests.processes import polyenc, refusal, started, wait_for_all

A100 = RankFacts("n1", "A100", "gpu-1", "bf16", 8, "torch 2.13")
FAST = AllReduce("nccl", 10**9, 0.01)


@pytest.mark.slow
def test_one_machine(tmp_path):
    report = polyenc("doctor", tmp_path / "runs" / "new").out
    assert re.search(r"^0 .* torch \d.* deepspeed \d", report, re.MULTILINE)
    assert "Nothing stands in the way" in report
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "On rank 0: Cannot write in" in refusal("doctor", tmp_path / "file")


def _doctor_in_a_folder_of_its_own(parent):
    (parent / os.environ["RANK"]).mkdir()
    os.chdir(parent / os.environ["RANK"])
    probes.SHARING_SECONDS = 0
    return main(["doctor"])


def test_a_folder_that_the_ranks_do_not_share(tmp_path):
    with started(_doctor_in_a_folder_of_its_own, tmp_path, ranks=2) as children:
        first, second = wait_for_all(children)
    assert (first.value, second.value) == (2, 2)
    assert "On ranks 0, 1: The other ranks' files do not show" in first.err
    assert "error" not in second.err


def test_a_gpu_that_torch_cannot_use(tmp_path):
    env = {"SLURM_STEP_GPUS": "0", "CUDA_VISIBLE_DEVICES": "99"}
    assert "Slurm gave this job a GPU, but" in refusal("doctor", tmp_path, env=env)


def test_advice_on_gpus():
    other = replace(A100, host="n2", gpu_id="gpu-2")
    assert not [*faults([A100, other], [None, None], FAST), *cautions([A100, other], FAST)]
    assert "share a GPU" in next(faults([A100, A100], [None, None], FAST))
    assert "different versions" in next(faults([A100, replace(other, versions="torch 2.11")], [None, None], FAST))
    assert "GPUs differ" in next(cautions([A100, replace(other, device="V100")], FAST))
    assert "--cpus-per-task" in next(cautions([replace(A100, cores=1)], FAST))
    assert "NCCL_SOCKET_IFNAME" in next(cautions([A100, other], replace(FAST, seconds=8)))


def _doctor_where_fine_tuning_loses_a_ranks_gradient(folder):
    from pretrain.engine.zero.engine import Engine
    from pretrain.pretraining_model import PretrainingModel

    backward = Engine.backward

    def faulty(engine, loss, last):
        backward(engine, loss * (engine.ranks.is_first or isinstance(engine.module, PretrainingModel)), last)

    Engine.backward = faulty
    timed = ("--set", "size=tiny", "--set", "global_batch_tokens=512", "--set", "steps=2")
    return main(["doctor", str(folder), "--train", *timed])


@pytest.mark.slow
def test_training_is_compared_with_the_cpu_and_timed_and_leaves_nothing(tmp_path, tmp_path_factory):
    env = {"XDG_CACHE_HOME": str(cache := tmp_path_factory.mktemp("cache"))}
    with started(_doctor_where_fine_tuning_loses_a_ranks_gradient, tmp_path, ranks=2, env=env) as children:
        first, second = wait_for_all(children)
    assert (first.value, second.value) == (2, 2), first.err + second.err
    errors = {(row[0], row[1]): float(row[2]) for row in re.findall(r"(?m)^(\w+) +(\w+) +([\d.]+)% ", first.out)}
    assert [errors["pretrain", name] for name in ("losses", "gradients", "updates")] == [0, 0, 0]
    assert errors["rank", "scores"] == 0
    assert re.search(r"error: These differ .*finetune's gradients, finetune's updates\. .*precision=fp32", first.err)
    assert re.search(r"BERT-tiny, ZeRO-1, fp32, 256 tokens .*\n(.*\n)*speed +[1-9][\d,]* tokens/s, MFU", first.out)
    assert not second.out and not list(tmp_path.iterdir())
    tokens_per_second = int(re.search(r"([\d,]+) tokens/s", first.out)[1].replace(",", ""))
    stored = json.loads((cache / "polyenc/speed-cpu.json").read_text())
    # Two layers of 12 matrices of 128 x 128, and at most 30,000 logits for 15% of the tokens.
    assert 6 * 24 * 128**2 < 2 * stored["flops_per_rank"] / tokens_per_second < 6 * (30 * 128**2 + 4500 * 128)


def test_a_plan_takes_its_time_from_the_measured_speed(small_shards, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = "reddit", "--data", small_shards, "--out", tmp_path / "run", "--steps", 1000, "--dry-run"

    def planned(*more):
        out = polyenc("pretrain", *flags, *more, env={"XDG_CACHE_HOME": str(tmp_path)}).out
        return re.search(r"(?m)^time +(.*)", out)[1]

    assert "`polyenc doctor --train` measures it" in planned()
    remember_speed(torch.device("cpu"), 2, 1e12)
    # 32M tokens through BERT-base's 85M weights of matrices, and a little for attention and the logits.
    assert pytest.approx(4.55 * 3600, rel=0.01) == 6 * 85e6 * 32e6 / 1e12
    assert re.match(r"roughly 4h 3\dm, at the speed that doctor measured on 2 x CPU", planned())
    assert re.match(r"roughly 2h 1\dm, but --max-hours ends it first", planned("--nproc", 2, "--max-hours", 1))


def test_what_the_trial_advises(capsys):
    metrics = {"tokens_per_second": 6e5, "mfu": 0.4, "data_wait_share": 0, "slowest_rank_lag": 1.02, "memory_gb": 20}

    def report(error=0.01, **changes):
        speed = Speed(
            "base", 32_000, {**metrics, **changes}, {"flash attention": None, "compile": "no compiler"}, 10**9
        )
        findings = Findings([Comparison("rank", "scores", error, "bf16")], speed, "ZeRO-1, bf16", on_gpu=True)
        findings.show()
        return *capsys.readouterr(), list(findings.faults())

    out, advice, found = report()
    assert re.search(r"flash attention +on\ncompile +off: no compiler\nspeed +600,000 tokens/s, MFU 40%", out)
    assert not advice and not found
    assert "--loader-workers" in report(data_wait_share=0.3)[1]
    assert "Rank 5 takes 2.0 times" in report(slowest_rank_lag=2, slowest_rank=5)[1]
    assert "MFU of 8% is low" in report(mfu=0.08)[1]
    assert "rank's scores" in report(error=float("nan"))[2][0]
