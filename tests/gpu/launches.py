"""Running a test's work on the chosen GPU. A real one takes seconds to start, so a launch holds many cases."""

import io
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from polyenc.cli import main
from pretrain.model.layers import PackedLayer
from tests.gpu import choice
from tests.processes import on_ranks

real_only = pytest.mark.skipif(not choice.IS_REAL, reason="This needs a real GPU")
simulated_only = pytest.mark.skipif(choice.IS_REAL, reason="This needs the simulated GPU")


@cache
def _real_generations():
    """Each GPU's major compute capability. Another process asks, so that this one never initialises CUDA."""
    code = "from torch.cuda import *; print(*(get_device_capability(gpu)[0] for gpu in range(device_count())))"
    shown = subprocess.check_output([sys.executable, "-c", code], env=choice.environment_with_gpus(), timeout=120)
    return list(map(int, shown.split()))


def need_gpus(count):
    if choice.IS_REAL:
        assert _real_generations(), "POLYENC_TEST_GPU is real, but torch finds no GPU."
        if len(_real_generations()) < count or min(_real_generations()) < 8:
            pytest.skip(f"This needs {count} GPU(s) of the Ampere generation or later")


def on_gpus(count, function, *args):
    """The first rank's result."""
    need_gpus(count)
    return on_ranks(count, function, *args, gpu=True)[0]


@contextmanager
def attention_calls():
    """Counts the uncompiled layers' calls on a GPU, by ("flash", "efficient" or "portable", the type's name)."""
    calls, run = Counter(), PackedLayer._run

    def counted(layer, hidden, *args):
        if hidden.is_cuda:
            attention = layer.choose_attention(hidden.device, hidden.dtype).attention
            precision = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}[hidden.dtype]
            calls[attention.__name__.removesuffix("_attention"), precision] += 1
        return run(layer, hidden, *args)

    with mock.patch.object(PackedLayer, "_run", counted):
        yield calls


def attention_for(precision):
    return {("efficient" if precision == "fp32" else "flash", precision)}


class Ran(NamedTuple):
    out: str
    err: str
    attention: set


def run_commands(commands, stdin=""):
    """For `on_gpus`: commands by name, in turn, in one process group. Returns a `Ran` for each name."""
    results = {}
    for name, words in commands.items():
        with (
            mock.patch("torch.distributed.destroy_process_group"),
            mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
            attention_calls() as calls,
        ):
            code = main(list(map(str, words)))
        assert code == 0, (name, err.getvalue())
        results[name] = Ran(out.getvalue(), err.getvalue(), set(calls))
    return results
