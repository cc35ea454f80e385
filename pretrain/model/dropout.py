"""Two quicker dropouts: for a CPU, where torch's own takes a third of a small model's step, and for compiled code."""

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


def use_quick_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, QuickDropout(child.p).train(child.training))


def draw_keys(masks: int, rows: int, columns: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """For each mask of `keyed_dropout`, a random int32 for each row and for each column."""

    def draw(count: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, device=device)

    return [(draw(rows), draw(columns)) for _ in range(masks)]


def keyed_dropout(values: Tensor, probability: float, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """Dropout by a hash of each element's two keys: MurmurHash3's finalizer, less its last step for the low bits.

    The compiler's own generator differs from torch's, so its graphs could be neither checked nor safely replayed.
    """
    if not probability:
        return values
    bits = row_keys[:, None] + column_keys
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        # The mask makes the shift unsigned, and the factor is written as a signed int32.
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * (factor - 2**32)
    return values * (bits >= int(probability * 2**32) - 2**31) * (1 / (1 - probability))
