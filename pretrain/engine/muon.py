"""Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for all other weights."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
# Of an update's elements. It is about AdamW's, so that one learning rate serves both (Liu et al. 2025).
_UPDATE_RMS = 0.2


def orthogonalized(matrices: Tensor) -> Tensor:
    """[count, rows, columns]: each matrix with its singular values moved near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _orthogonalize_in_place(matrices: list[Tensor]) -> None:
    """Those of one shape go together, since a GPU would otherwise wait for the launches."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, alike in by_shape.items():
        updates = orthogonalized(torch.stack(alike)) * (_UPDATE_RMS * math.sqrt(max(shape)))
        torch._foreach_copy_(alike, list(updates.contiguous()))


class Muon(torch.optim.AdamW):
    """A group with the key `matrices` is Muon's. Under ZeRO it also has a `Partition` for each of its flat tensors."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if "matrices" not in group]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if "matrices" in group and group["params"]:  # Stage 3 steps one group at a time, and empties the others.
                self._step_matrices(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        weights = group["params"]
        for weight in weights:
            if not self.state[weight]:  # The second moment stays zero. A checkpoint holds the same for every weight.
                self.state[weight] = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        gradients, momenta = [weight.grad for weight in weights], [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = list(torch._foreach_lerp(gradients, momenta, _MOMENTUM))  # Nesterov's look ahead.
        if "partitions" in group:
            updates = [group["partitions"][weights[0]].transformed(updates[0], _orthogonalize_in_place)]
        else:
            _orthogonalize_in_place(updates)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates, alpha=-group["lr"])
