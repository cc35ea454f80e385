"""A GPU that torch cannot use is an error, and not a reason to take the CPU."""

import os

import pytest
import torch

from polyenc.cli import main
from polyenc_core.errors import UserError
from pretrain import devices
from pretrain.devices import choose_device
from tests.processes import started, wait_for_all

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"


@pytest.mark.parametrize(
    ("env", "has_driver", "reason", "message"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "0"}, True, OLD_DRIVER, "Slurm gave"),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0"}, False, "Found no NVIDIA driver", "Slurm gave"),
        ({}, True, OLD_DRIVER, "This machine has a GPU"),
        ({"SLURM_STEP_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}, True, OLD_DRIVER, None),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_JOB_GPUS": "0"}, True, OLD_DRIVER, None),
        ({}, True, "No CUDA GPUs are available", None),
        ({}, False, "Found no NVIDIA driver", None),
    ],
)
def test_the_cpu_is_taken_only_where_no_gpu_was_meant(env, has_driver, reason, message, monkeypatch, tmp_path):
    def fail():
        raise RuntimeError(reason)

    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "absent")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # As after DeepSpeed is imported.
    monkeypatch.setattr(torch.cuda, "init", fail)
    assert choose_device("cpu").type == "cpu"
    if message is None:
        assert choose_device(None).type == "cpu"
        return
    with pytest.raises(UserError, match=f"{message}.*CUDA_VISIBLE_DEVICES=") as error:
        choose_device(None)
    assert reason in str(error.value)


def _with_a_broken_gpu_on_rank_1(*argv):
    if os.environ["RANK"] == "1":
        os.environ.update(SLURM_STEP_GPUS="0", CUDA_VISIBLE_DEVICES="99")
    return main([str(word) for word in argv])


def test_one_rank_without_its_gpu_stops_all_before_anything_is_written(tmp_path, command):
    with started(_with_a_broken_gpu_on_rank_1, *command(tmp_path, 1), ranks=2) as children:
        first, second = wait_for_all(children)
    assert (first.value, second.value) == (2, 2)
    assert "On rank 1 (" in first.err and "Slurm gave this job a GPU, but torch" in first.err
    assert "error" not in second.err and not list(tmp_path.iterdir())
