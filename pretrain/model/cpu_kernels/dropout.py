"""Dropout for a CPU, where torch's takes a third of a small model's step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def draw_kept(count: int, probability: float) -> Tensor:
    """`count` bytes, each 0 with this probability and else 1. They follow from the state of torch's generator alone."""
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = bits.random_raw(-(-count // 8)).view(np.uint8)[:count]
    threshold, remainder = divmod(probability * 256, 1)
    kept = draws > int(threshold)
    # One byte decides 255 cases of 256. A second draw for the rest keeps the probability exact.
    ties = np.flatnonzero(draws == int(threshold))
    kept[ties] = np.random.Generator(bits).random(len(ties)) >= remainder
    return torch.from_numpy(kept.view(np.uint8))


class _Masked(torch.autograd.Function):
    """Keeps a byte for each value, where autograd would keep a float."""

    @staticmethod
    def forward(context: Any, values: Tensor, kept: Tensor, scale: float) -> Tensor:
        context.save_for_backward(kept)
        context.scale = scale
        return kept.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0].to(gradient.dtype).mul_(gradient).mul_(context.scale), None, None


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1 or input.device.type != "cpu":
            return super().forward(input)
        kept = draw_kept(input.numel(), self.p).view(input.shape)
        return torch.as_tensor(_Masked.apply(input, kept, 1 / (1 - self.p)))  # type: ignore[no-untyped-call]
