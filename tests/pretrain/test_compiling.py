"""Compiled layers, on the CPU's compiler."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from pretrain.model import layers
from pretrain.model.encoder import encode
from pretrain.model.layers import compile_problem
from tests.needs import skip_unless
from tests.pretrain.runs import assert_state_close, state_of
from tests.pretrain.test_encoder import CPU, reference_model, texts, tuned, with_gradients
from tests.processes import on_ranks, polyenc


def fast_paths(run):
    return json.loads((run / "run.json").read_text())["fast_paths"]


@pytest.fixture
def compiler():
    skip_unless(shutil.which("g++"), "torch.compile needs a C++ compiler on a CPU")


@pytest.mark.slow
def test_compiled_training_equals_plain_pytorch(compiler, tmp_path, command, reference):
    polyenc(*command(tmp_path, 2, compile=True, zero_stage=2, activation_checkpointing=True), ranks=2)
    assert fast_paths(tmp_path)["compiled layers"] is None
    assert_state_close(state_of(tmp_path, 2), reference(2)[-1].state, 1e-3)


def _without_a_compiler(*argv):
    from polyenc.cli import main

    def missing(*_):
        raise RuntimeError("Cannot find a working triton installation.\nMore text")

    if os.environ["RANK"] == "1":
        layers._compiled = lambda function: missing
    else:
        layers._compiled = lambda function: function
    return main([str(word) for word in argv])


def test_all_ranks_fall_back_if_one_cannot_compile(tmp_path, command, reference):
    assert on_ranks(2, _without_a_compiler, *command(tmp_path, 2, compile=True, zero_stage=2)) == [0, 0]
    assert fast_paths(tmp_path)["compiled layers"] == "Cannot find a working triton installation."
    assert_state_close(state_of(tmp_path, 2), reference(2)[-1].state, 1e-4)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda output: output, None),
        (lambda output: output.roll(1, 0), "their output or gradient differs"),
        (lambda output: 0.9 * output + 0.1 * output.detach(), "their output or gradient differs"),
    ],
)
def test_the_check_tells_a_wrong_graph_from_a_right_one(spoil, problem, monkeypatch):
    # The check runs the compiled layer first, and then the same with the compiler turned off.
    # Each time it has two graphs, and the second gives the output.
    spoilers = iter([tuple, spoil, tuple, lambda output: output])
    monkeypatch.setattr(layers, "_compiled", lambda function: lambda *inputs: next(spoilers)(function(*inputs)))
    model, before = tuned(reference_model("bert", dropout=0.1)), torch.get_rng_state()
    assert compile_problem(model.encoder.layer[0], CPU, torch.float32) == problem
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert"])
def test_a_pass_without_gradients_draws_the_same_dropout(kind, monkeypatch):
    monkeypatch.setattr(layers, "_compiled", lambda function: function)
    model, packed = tuned(reference_model(kind, dropout=0.2)), texts(np.array([3, 30, 8]))
    model.embeddings.requires_grad_(False)
    for layer in model.modules():
        layer.is_compiled = True
    torch.manual_seed(1)
    first = with_gradients(model, encode(model, packed))
    assert {name for name, value in model.named_parameters() if ".layer" in f".{name}"} <= first.keys()
    with torch.no_grad():
        torch.manual_seed(1)
        replayed = encode(model, packed)
        assert not torch.equal(encode(model, packed), replayed)
    assert torch.equal(replayed, first["outputs"]) and not replayed.requires_grad
