"""The key that turns the CPU kernels off, and what they may change in a process. The processor passes for AMD."""

import os
import random

import numpy as np
import pytest
import torch

from polyenc import Ranker
from polyenc.cli import main
from pretrain.model import cpu_kernels
from pretrain.model.cpu_kernels import attention, dropout, linear
from tests.processes import on_ranks

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch lacks oneDNN")
KERNELS = {"attention": attention._Attention, "dropout": dropout._Masked, "linear": linear._Linear}
LIMITS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}


def as_on_amd():
    """Returns a set that collects the names of the kernels that run."""
    cpu_kernels.is_amd_with_avx512 = linear.is_amd_with_avx512 = lambda: True
    torch.backends.cpu.get_cpu_capability = lambda: "AVX512"
    linear.onednn_is_quicker.cache_clear()
    for name in LIMITS:
        os.environ.pop(name, None)
    used = set()
    for name, kernel in KERNELS.items():
        kernel.apply = lambda *inputs, name=name, apply=kernel.apply: used.add(name) or apply(*inputs)
    return used


def _kernels_of(*commands):
    used, results = as_on_amd(), []
    for words in commands:
        used.clear()
        assert main(list(map(str, words))) == 0
        results.append(set(used))
    return results


def test_one_key_turns_all_kernels_off_in_both_trainings(tmp_path, command, toy_bert, task_files):
    commands = []
    for is_on in (False, True):
        data = ["--train", task_files[1], "--valid", task_files[1], "--init", toy_bert, "--out", tmp_path / f"f{is_on}"]
        keys = f"--steps 1 --global-batch-size 4 --loader-workers 0 --dropout 0.1 --set cpu_kernels={is_on}"
        commands += [
            command(tmp_path / f"p{is_on}", 1, dropout=0.1, cpu_kernels=is_on),
            ["finetune", *data, *keys.split()],
        ]
    assert on_ranks(1, _kernels_of, *commands)[0] == [set(), set(), set(KERNELS), set(KERNELS)]


def process_settings():
    return {
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "precision": (torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "modes": (torch.is_grad_enabled(), torch.backends.mkldnn.enabled, torch.are_deterministic_algorithms_enabled()),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
    }


def _rank_in_python_and_then_by_command(run, out):
    used, before = as_on_amd(), process_settings()
    ranker = Ranker.load(run)
    ranker.rank("we like cats", ranker.index(["two cats", "old trains"]))
    ranker.score("we like cats", ["good soup"])
    assert used == {"linear"}
    assert process_settings() == before
    (out / "replies.txt").write_text("two cats\nold trains\n")
    assert main(["index", str(run), str(out / "replies.txt"), "--out", str(out / "index")]) == 0
    assert {os.environ[name] for name in LIMITS} == {"16"}


def test_a_ranker_changes_no_setting_of_the_process_and_a_command_limits_the_cache(trained, tmp_path):
    on_ranks(1, _rank_in_python_and_then_by_command, trained("poly"), tmp_path)
