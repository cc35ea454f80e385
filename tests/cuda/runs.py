"""Running work on the null GPU, and what it saw. A process takes seconds to start, so a launch holds many cases."""

import gc
import io
import itertools
import os
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tests.cuda import null_gpu
from tests.gpu import choice, stand_in
from tests.processes import on_ranks


def card(ranks=1, sm=90, gib=80, driver=13000):
    """All of a process's variables."""
    values = {"NULL_GPU_SM": sm, "NULL_GPU_GIB": gib, "NULL_GPU_DRIVER": driver}
    visible = ",".join(map(str, range(ranks)))
    return {
        **choice.environment_with_gpus(),
        "POLYENC_QUIET": "1",
        **stand_in.environment("null"),
        "CUDA_VISIBLE_DEVICES": visible,
        **{k: str(v) for k, v in values.items()},
    }


def on_null_gpu(function, *args, ranks=1, **description):
    """Each rank's result."""
    env = card(ranks, **description)
    with mock.patch.dict(os.environ, env):  # The library is loaded as a process starts.
        return on_ranks(ranks, function, *args, gpu=True, env=env, seconds=1500)


@dataclass
class Watched:
    out: str = ""
    err: str = ""
    # The log of each step but the first, which holds the start.
    steps: list = field(default_factory=list)
    # The log after the last step, or of a command without steps.
    rest: list = field(default_factory=list)
    collectives: list = field(default_factory=list)
    # The graphs that were compiled after the start-up check.
    late_graphs: int = 0
    compiled_layers: int = 0
    # The weights that do not start at a multiple of 16 bytes, although their size is one.
    misaligned: list = field(default_factory=list)
    micro_batch_tokens: int = 0
    peak_bytes: int = 0


class _Enough(BaseException):
    pass


def _graphs():
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def watched(words, to_the_end=False, expect=0):
    """Unless `to_the_end`, training is cut off after its last step, which spares saving a large model."""
    import torch

    from polyenc.cli import main
    from pretrain.engine.zero.engine import Engine

    words, seen, start, step = list(map(str, words)), Watched(), Engine.__init__, Engine.step
    last_step = None if to_the_end else int(dict(itertools.pairwise(words))["--steps"])

    def started(engine, *args):
        start(engine, *args)
        weights = engine.module.named_parameters()
        seen.misaligned = [name for name, p in weights if p.data_ptr() % 16 and p.nbytes and not p.nbytes % 16]
        seen.compiled_layers = sum(getattr(module, "is_compiled", False) for module in engine.module.modules())
        seen.micro_batch_tokens, engine.checked_graphs = engine.micro_batch_tokens, _graphs()
        torch.cuda.reset_peak_memory_stats()

    def stepped(engine, lr):
        outcome = step(engine, lr)
        seen.steps.append(null_gpu.take_log())
        seen.late_graphs = _graphs() - engine.checked_graphs
        if engine.step_number == last_step:
            raise _Enough
        return outcome

    null_gpu.take_log()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(Engine, __init__=started, step=stepped))
        stack.enter_context(mock.patch("torch.distributed.destroy_process_group"))
        stack.enter_context(mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hello there\n"))))
        out, err = (stack.enter_context(redirect(io.StringIO())) for redirect in (redirect_stdout, redirect_stderr))
        with suppress(_Enough):
            assert main(words) == expect, err.getvalue()
    seen.rest = null_gpu.take_log()
    seen.collectives = [line for lines in (*seen.steps, seen.rest) for line in lines if "nccl" in line]
    seen.out, seen.err, seen.steps = out.getvalue(), err.getvalue(), seen.steps[1:]
    if not expect:
        seen.peak_bytes = torch.cuda.max_memory_reserved()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return seen


def watched_in_turn(commands, *options):
    return {name: watched(words, *options) for name, words in commands.items()}


def finetuning(files, init, out, head, *flags):
    inputs = ["--train", files[0], "--valid", files[1], "--init", init]
    return ["finetune", *inputs, "--out", out, "--arch", head, "--steps", 3, "--global-batch-size", 16, *flags]


def layer_launches(precision, modes=(False, True)):
    """Of a forward and backward pass over texts of many lengths, for each kind of layer at base size.

    `modes` says whether it is compiled.
    """
    import torch
    from transformers import AutoConfig, AutoModel

    from pretrain.engine.zero.engine import DTYPES
    from pretrain.model.encoder import pack_layers
    from pretrain.model.packing import Packed

    device, dtype, lengths, found = torch.device("cuda", 0), DTYPES[precision], np.arange(2, 257), {}
    for kind, name, number in (
        ("bert", "BERT", 0),
        ("modernbert", "ModernBERT, global", 3),
        ("modernbert", "ModernBERT, window", 1),
    ):
        ids = {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "cls", "sep")}
        model = AutoModel.from_config(AutoConfig.for_model(kind, num_hidden_layers=number + 1, vocab_size=8, **ids))
        pack_layers(model.train())
        layer = [module for module in model.modules() if hasattr(module, "is_compiled")][number].to(device, dtype)
        packed = Packed.of(np.zeros(lengths.sum()), np.zeros(lengths.sum()), lengths, device)
        for layer.is_compiled in modes:
            for _ in range(2):  # The first pass checks the kernel, compiles and tunes.
                layer.zero_grad()
                hidden = torch.empty(lengths.sum(), layer.width, device=device, dtype=dtype, requires_grad=True)
                null_gpu.take_log()
                layer(hidden, packed).backward(torch.empty_like(hidden))
            found[f"{name}{', compiled' * layer.is_compiled}"] = null_gpu.count("launch", null_gpu.take_log())
    return found
