"""Starting small runs, and reading what they wrote."""

import json
import time
from contextlib import suppress

import psutil
import torch
from safetensors.torch import load_file

from pretrain.engine.saving.run_folder import RunFolder, read_log
from tests.processes import TIME_LIMIT, on_ranks

# Clipping is at work in some steps, and epsilon keeps Adam from magnifying the rounding of gradients near zero.
KEYS = {
    "global_batch_tokens": 300, "micro_batch_tokens": 70, "objectives": "joint", "dropout": 0.0, "optimizer": "adam",
    "lr": 2e-3, "warmup_steps": 3, "beta1": 0.9, "beta2": 0.98, "epsilon": 1e-4, "weight_decay": 0.1, "clip_norm": 1.5,
    "log_steps": 1, "valid_tokens": 100, "loader_workers": 0, "keep_checkpoints": 100, "precision": "fp32",
}  # fmt: skip


def settings(**keys):
    return [
        word for key, value in {**KEYS, **keys}.items() if value is not None for word in ("--set", f"{key}={value}")
    ]


def run_in_turn(commands):
    from deepspeed.accelerator import get_accelerator

    from polyenc.cli import main

    # DeepSpeed refuses fp16 on most CPUs, and yet runs it, overflows included.
    get_accelerator().is_fp16_supported = lambda: True
    for command in commands:
        assert main([str(word) for word in command]) == 0, command


def run_all(ranks, commands, **options):
    """Several commands in one launch."""
    on_ranks(ranks, run_in_turn, list(commands), **options)


def steps_saved(run):
    return sorted(RunFolder(run).checkpoints.steps())


def state_of(run, step):
    shares = (run / "checkpoints" / f"step-{step}").glob("state-*.safetensors")
    return {name: tensor for share in shares for name, tensor in load_file(share).items()}


def content_of(run, step):
    return json.loads((run / "checkpoints" / f"step-{step}" / "checkpoint.json").read_text())["content"]


def logged(run, key="loss", name="metrics.jsonl"):
    return [line.get(key) for line in read_log(run / name)]


def assert_identical(run, other, step):
    """The weights, the optimizer's state and the curves, bit for bit."""
    torch.testing.assert_close(state_of(run, step), state_of(other, step), rtol=0, atol=0)
    for key in ("step", "loss", "lr", "grad_norm", "tokens", "loss_scale"):
        assert logged(run, key) == logged(other, key), key


def assert_state_close(state, expected, tolerance):
    """Each tensor, by its norm. Some gradients are zero but for rounding, so the others set a floor."""
    assert state.keys() == expected.keys()
    for part in {name.partition("/")[0] for name in expected}:
        norms = {name: tensor.norm() for name, tensor in expected.items() if name.startswith(f"{part}/")}
        floor = 0.01 * max(norms.values())
        for name, norm in norms.items():
            assert state[name].dtype == torch.float32
            assert (state[name] - expected[name]).norm() <= tolerance * max(norm, floor), name


def is_gone(process):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until(condition, children=()):
    deadline = time.monotonic() + TIME_LIMIT
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        for child in children:
            assert child.process.is_alive() or condition(), child.read("err")
        time.sleep(0.01)
