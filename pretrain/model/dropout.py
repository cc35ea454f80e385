"""Dropout for compiled code."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

# A random int32 for each row, and one for each column.
DropoutKeys = tuple[Tensor, Tensor]


def draw_keys(rows: int, columns: int, device: torch.device) -> DropoutKeys:
    def draw(count: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, device=device)

    return draw(rows), draw(columns)


def is_active(module: nn.Module | None) -> TypeGuard[nn.Dropout]:
    """A layer that lacks a dropout has None or an identity in its place."""
    return isinstance(module, nn.Dropout) and module.p > 0


def apply_dropout(module: nn.Module | None, values: Tensor, keys: DropoutKeys | None) -> Tensor:
    """Compiled code gives `keys`."""
    if not is_active(module):
        return values
    return keyed_dropout(values, module.p, *keys) if keys else module(values)


def keyed_dropout(values: Tensor, probability: float, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """Dropout by a hash of each element's two keys: MurmurHash3's finalizer, less its last step for the low bits.

    The compiler's own generator differs from torch's, so its graphs could be neither checked nor safely replayed.
    """
    bits = row_keys[:, None] + column_keys
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        # The mask makes the shift unsigned, and the factor is written as a signed int32.
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * (factor - 2**32)
    return values * (bits >= int(probability * 2**32) - 2**31) * (1 / (1 - probability))
