"""Attention within each text of a packed row: a portable way, and one CUDA kernel that is checked against it."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from polyenc_core.console import warn
from polyenc_core.errors import first_line
from pretrain.model.packing import Packed


def portable_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float
) -> Tensor:
    """All are [tokens, heads, width]. Texts of one length go through torch's own kernel together."""
    outputs = [
        nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout_p=dropout, scale=scale
        )
        .transpose(1, 2)
        .flatten(0, 1)
        for q, k, v in zip(packed.by_run(query), packed.by_run(key), packed.by_run(value), strict=True)
    ]
    return torch.cat(outputs)


def flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, dropout: float, scale: float
) -> Tensor:
    """One CUDA kernel for all lengths. `torch.nn.attention.varlen` wraps this operator, but without its dropout."""
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, bounds, bounds, longest, longest, dropout, False, False, scale=scale
    )[0]
    return output


def flash_attention(query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float) -> Tensor:
    return flash_kernel(query, key, value, packed.bounds, packed.longest, dropout, scale)


def disagreement(kernel: Any, device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """Why `kernel` cannot stand in for the portable attention, if it cannot."""
    lengths = np.array([1, 7, 7, 70, 130])
    packed = Packed.of(np.zeros(lengths.sum()), np.zeros(lengths.sum()), lengths, device)
    noise = torch.randn(4, int(lengths.sum()), 2, width, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def run(attention: Any, precision: torch.dtype, dropout: float) -> list[Tensor]:
        # As in a layer, they are slices of one product.
        inputs = noise[:3].transpose(0, 1).contiguous().to(precision).requires_grad_().unbind(1)
        output = attention(*inputs, packed, dropout, width**-0.5)
        return [
            part.float() for part in (output.detach(), *torch.autograd.grad(output, inputs, noise[3].to(precision)))
        ]

    try:
        plain = run(portable_attention, torch.float32, 0.0)
        for fast, expected in zip(run(kernel, dtype, 0.0), plain, strict=True):
            if not (fast - expected).norm() <= 0.03 * expected.norm():
                return "its output or gradient differs"
        # The output is linear in the values, so these two sums agree only if backward replays forward's dropout.
        output, _, _, value_gradient = run(kernel, dtype, 0.5)
        gap = ((output * noise[3]).sum() - (value_gradient * noise[2]).sum()).abs()
        if not gap <= 0.05 * output.norm() or (output - plain[0]).norm() < 0.1 * plain[0].norm():
            return "its dropout is wrong"
    except Exception as error:  # A private operator may fail in any way on another torch or GPU.
        return first_line(error)
    return None


@cache
def flash_problem(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """Why heads of this width cannot use flash attention here, if they cannot."""
    if device.type != "cuda" or dtype == torch.float32:
        return "it needs a GPU and half precision"
    # The check must leave the dropout of the pass that it interrupts as it was.
    with torch.random.fork_rng([device]), torch.inference_mode(False), torch.enable_grad():
        problem = disagreement(flash_attention, device, dtype, width)
    if problem:
        warn(f"The fast attention kernel is not used ({problem}). Results are right, but slower.")
    return problem
