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
    # Whether the layers' matrices get a group to themselves, which also lists them as `matrices`.
    needs_whole_matrices: bool = False


def _adam(groups: list[dict[str, Any]], **options: Any) -> Any:
    import torch

    return torch.optim.AdamW(groups, fused=True, **options)


def _adamax(groups: list[dict[str, Any]], **options: Any) -> Any:
    import torch

    return torch.optim.Adamax(groups, **options)


def _muon(groups: list[dict[str, Any]], **options: Any) -> Any:
    from pretrain.engine.muon import Muon

    return Muon(groups, fused=True, **options)


OPTIMIZERS = {
    "adam": Optimizer(_adam, ("exp_avg", "exp_avg_sq")),
    "adamax": Optimizer(_adamax, ("exp_avg", "exp_inf")),
    "muon": Optimizer(_muon, ("exp_avg", "exp_avg_sq"), needs_whole_matrices=True),
}
