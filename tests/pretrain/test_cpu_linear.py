"""oneDNN's linear layer against torch's own, whether or not this processor would choose it."""

import copy

import pytest
import torch
from torch import nn

from pretrain.model.cpu_kernels import linear as cpu_linear

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch lacks oneDNN")


@pytest.fixture
def products(monkeypatch):
    """Turns the kernel on, and collects its calls."""
    calls, product = [], cpu_linear.onednn_product
    monkeypatch.setattr(cpu_linear, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(cpu_linear, "onednn_product", lambda *factors: calls.append(1) or product(*factors))
    return calls


def quick(original):
    (layer := copy.deepcopy(original)).__class__ = cpu_linear.QuickLinear
    return layer


def with_gradients(layer, values, loss):
    output = layer(values := values.detach().requires_grad_())
    loss(output).backward()
    return [output, values.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.mark.parametrize("loss", [torch.sum, lambda output: output.mT.sin().sum()], ids=["broadcast", "transposed"])
@pytest.mark.parametrize("widths", [(16, 16), (33, 130), (130, 33)])
def test_outputs_and_gradients_are_torchs(products, widths, loss):
    torch.manual_seed(0)
    inputs = widths[0]
    for values in (
        torch.randn(0, inputs),
        torch.randn(1, 1, inputs),
        torch.randn(16, inputs),
        torch.randn(1, 301, inputs),
        torch.randn(inputs, 50).T,
        torch.randn(20, 3, inputs)[:, 0],
        torch.randn(5, 7, inputs + 1)[:, 1:, 1:],
        torch.randn(inputs).expand(40, -1),
    ):
        for bias, trained in ((True, True), (False, True), (True, False)):
            original = nn.Linear(*widths, bias=bias).requires_grad_(trained)
            products.clear()
            ours = with_gradients(quick(original), values, loss)
            assert len(products) == 2 + trained
            torch.testing.assert_close(ours, with_gradients(original, values, loss), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_are_left_to_torch(products, dtype):
    original, values = nn.Linear(32, 32, dtype=dtype), torch.randn(40, 32, dtype=dtype)
    assert torch.equal(quick(original)(values), original(values))
    assert not products


def test_weights_changed_in_place_are_seen(products):
    layer, values = quick(nn.Linear(32, 32)), torch.randn(40, 32)
    before = layer(values)
    for parameter in layer.parameters():
        parameter.data.mul_(2)
    torch.testing.assert_close(layer(values), 2 * before)


def test_the_check_passes_only_a_right_kernel():
    with torch.inference_mode(), torch.device("meta"):
        assert cpu_linear.is_sound(cpu_linear.onednn_linear)
    assert not cpu_linear.is_sound(lambda values, weight, bias: values @ (2 * weight - weight.detach()).T + bias)
    assert not cpu_linear.is_sound(lambda *_: torch.ops.mkldnn.no_such_operator())
