"""Linear layers for AMD processors with AVX-512, where oneDNN's fp32 products are twice as fast as torch's default."""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from polyenc_core.console import warn
from pretrain.model.cpu_kernels import is_amd_with_avx512

# Below this, in any dimension, building a kernel for a new shape costs more than it saves.
_LEAST_SIZE = 16


def onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, by the operator that `torch.compile` uses for it."""
    if min(rows.shape[:-1].numel(), *weight.shape) < _LEAST_SIZE:
        return nn.functional.linear(rows, weight, bias)
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], ""))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(values, weight)
        return onednn_product(values, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = context.saved_tensors
        rows, d_rows = (part.reshape(-1, part.shape[-1]).contiguous() for part in (values, gradient))
        wants_values, wants_weight, wants_bias = context.needs_input_grad
        d_values = onednn_product(d_rows, weight.T).view(values.shape) if wants_values else None
        if not wants_weight:
            d_weight = None
        elif rows.numel() + weight.numel() < d_rows.numel():  # The left factor is copied, so it is the smaller.
            d_weight = onednn_product(rows.T, d_rows.T).T.contiguous()
        else:
            d_weight = onednn_product(d_rows.T, rows.T)
        return d_values, d_weight, d_rows.sum(0) if wants_bias else None


def onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.as_tensor(_Linear.apply(values, weight, bias))  # type: ignore[no-untyped-call]


def is_sound(kernel: Any) -> bool:
    """Whether `kernel` gives the output and gradients of torch's linear layer."""
    generator = torch.Generator().manual_seed(0)

    def agrees(rows: int, inputs: int, outputs: int) -> bool:
        shapes = ((1, rows, inputs), (outputs, inputs), (outputs,), (1, rows, outputs))
        *factors, gradient = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
        results = (function(*factors) for function in (kernel, nn.functional.linear))
        ours, expected = ((result, *torch.autograd.grad(result, factors, gradient)) for result in results)
        return all(torch.allclose(one, other, atol=1e-4) for one, other in zip(ours, expected, strict=True))

    # A private operator may fail in any way on another torch. The caller may be building a model on the meta device.
    with suppress(Exception), torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
        return agrees(70, 17, 40) and agrees(19, 40, 17)
    return False


@cache
def onednn_is_quicker() -> bool:
    """By the processor's kind: a timing could choose otherwise after a restart, and change a run's last bits."""
    if not is_amd_with_avx512() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if not (sound := is_sound(onednn_linear)):
        warn("oneDNN's matrix product fails its check and is not used. Results are right, but slower.")
    return sound


def linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`nn.functional.linear`, by the quicker way. No size may choose it, since ZeRO needs one graph on all ranks."""
    if (
        values.is_cpu
        and values.dtype == weight.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_quicker()
    ):
        return onednn_linear(values, weight, bias)
    return nn.functional.linear(values, weight, bias)


class QuickLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
