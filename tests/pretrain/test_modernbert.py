"""ModernBERT's window and rotary positions on every attention path, against Hugging Face's model."""

from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModel

from pretrain.model import attention, layers
from pretrain.model.encoder import encode, training_flops
from pretrain.model.layers import compile_problem
from tests.gpu import flash
from tests.needs import hub_model
from tests.pretrain.plain import padded
from tests.pretrain.test_compiling import compiler  # noqa: F401
from tests.pretrain.test_encoder import CPU, LENGTHS, reference_model, texts, tuned, with_gradients
from tests.processes import on_ranks

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 2048}


def stock_outputs(stock, packed, lengths):
    mask = padded(np.ones(lengths.sum()), lengths)
    return stock(padded(packed.tokens, lengths), attention_mask=mask).last_hidden_state[mask.bool()]


def error(found, expected):
    return float(((found.float() - expected).norm() / expected.norm()).detach())


@pytest.mark.parametrize(
    "keys",
    [
        {"local_attention": 7, "global_attn_every_n_layers": 3},
        {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "hidden_activation": "silu"},
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 9.0}}},
    ],
    ids=["odd window", "biases", "scaled positions"],
)
def test_other_configs_give_the_stock_outputs_and_gradients(keys, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 4)  # The longest text takes five blocks.
    stock, packed = reference_model("modernbert", **keys), texts()
    model = tuned(stock)
    found, expected = encode(model, packed), stock_outputs(stock, packed, LENGTHS)
    torch.testing.assert_close(with_gradients(model, found), with_gradients(stock, expected), rtol=1e-4, atol=1e-4)


def test_the_cpu_kernel_keeps_the_window():
    """It runs only with dropout, so the probability is too small to drop anything."""
    stock, packed = reference_model("modernbert", dropout=1e-12), texts()
    with mock.patch.object(attention, "scaled_dot_product_attention", None):
        found = encode(tuned(stock), packed)
    torch.testing.assert_close(found, stock_outputs(stock, packed, LENGTHS), rtol=1e-4, atol=1e-4)


def test_half_precision_does_not_round_the_rotary_frequencies():
    stock, lengths = reference_model("modernbert", num_attention_heads=1), np.array([1500])
    packed = texts(lengths)
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.copy_(parameter.bfloat16())
        # As DeepSpeed does, this rounds the buffers too. Going back leaves no other rounding to hide that.
        found = encode(tuned(stock).bfloat16().float(), packed)
        assert error(found, stock_outputs(stock, packed, lengths)) < 1e-4


def test_flops_leave_out_the_pairs_beyond_the_window():
    narrow, wide = (reference_model("modernbert", local_attention=size).config for size in (4, 128))
    beyond = sum(abs(query - key) > 2 for length in LENGTHS for query in range(length) for key in range(length))
    assert training_flops(wide, LENGTHS) - training_flops(narrow, LENGTHS) == 6 * 2 * wide.hidden_size * beyond


def _compiled_error_and_graphs():
    flash.install()
    layers.choose_attention = lambda *_: attention.AttentionChoice(attention.flash_attention, None)
    stock, dtype = reference_model("modernbert", num_hidden_layers=4, initializer_range=0.1), torch.float16
    model, errors = tuned(stock).to(dtype), []
    variants = {layer.variant: layer for layer in model.layers}.values()
    assert [compile_problem(layer, CPU, dtype) for layer in variants] == [None] * 3
    graphs = [torch._dynamo.utils.counters["stats"]["unique_graphs"]]
    for layer in model.layers:
        layer.is_compiled = True
    for lengths in (LENGTHS, np.array([30, 4])):
        found = with_gradients(model, encode(model, texts(lengths)))
        expected = with_gradients(stock, stock_outputs(stock, texts(lengths), lengths))
        errors += [error(found[name], expected[name]) for name in expected]
    return max(errors), [*graphs, torch._dynamo.utils.counters["stats"]["unique_graphs"]]


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
def test_compiled_layers_keep_the_window_and_need_only_the_graphs_that_were_checked():
    ((worst, graphs),) = on_ranks(1, _compiled_error_and_graphs, seconds=600)
    assert worst < 0.01 and graphs == [3, 3]


@pytest.mark.slow
def test_the_released_model_gives_its_own_outputs_beyond_its_window():
    stock, lengths = AutoModel.from_pretrained(hub_model("answerdotai/ModernBERT-base")), np.array([150])
    packed = texts(lengths)
    with torch.no_grad():
        assert error(encode(tuned(stock).eval(), packed), stock_outputs(stock, packed, lengths)) < 1e-4
