"""The optimizers that a run can use. Planning reads this table, so torch is imported only when one is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Optimizer:
    # Called as torch's optimizers are: `build(parameter_groups, lr=..., betas=..., eps=...)`.
    build: Callable[..., Any]
    # The tensors that it keeps for each parameter, apart from `step`. Checkpoints hold them under these names.
    state: tuple[str, ...]


def _adam(groups: list[dict[str, Any]], **options: Any) -> Any:
    import torch

    return torch.optim.AdamW(groups, fused=True, **options)


def _adamax(groups: list[dict[str, Any]], **options: Any) -> Any:
    import torch

    return torch.optim.Adamax(groups, **options)


OPTIMIZERS = {
    "adam": Optimizer(_adam, ("exp_avg", "exp_avg_sq")),
    "adamax": Optimizer(_adamax, ("exp_avg", "exp_inf")),
}
