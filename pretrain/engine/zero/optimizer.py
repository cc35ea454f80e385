"""Building a run's optimizer, and checking that ZeRO can split it and a checkpoint can hold it."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from polyenc_core.errors import UserError
from pretrain.engine.config import TrainingConfig
from pretrain.engine.optimizers import OPTIMIZERS


def has_odd_size(parameter: Tensor) -> bool:
    """Whether, in half precision, it would push whatever follows it off a multiple of 16 bytes."""
    return parameter.numel() % 8 > 0


def build_optimizer(
    parameters: list[nn.Parameter], config: TrainingConfig, in_layers: Set[Tensor] | None = None
) -> Any:
    row = OPTIMIZERS[config.optimizer]
    # ZeRO lays a group's weights end to end. Compiled kernels fault on misaligned ones, and tensor cores slow down.
    parameters = sorted(parameters, key=has_odd_size)
    whole = {p for p in parameters if row.needs_whole_matrices and p.ndim == 2 and p in (in_layers or ())}
    if row.needs_whole_matrices and in_layers is not None and not whole:
        raise UserError(
            f"optimizer={config.optimizer} trains the layers of a BERT, ModernBERT, RoBERTa or DistilBERT, and this "
            "run trains none. Use --set optimizer=adam."
        )
    matrices = [p for p in parameters if p in whole]
    decayed = [p for p in parameters if p not in whole and (p.ndim > 1 or not config.weight_decay)]
    others = [p for p in parameters if p.ndim <= 1 and config.weight_decay]
    groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": others, "weight_decay": 0.0},
        {"params": matrices, "weight_decay": config.weight_decay, "matrices": list(matrices)},
    ]
    groups = [group for group in groups if group["params"]]
    return row.build(groups, lr=config.lr, betas=(config.beta1, config.beta2), eps=config.epsilon)


def _try_out(weights: list[Tensor], config: TrainingConfig) -> tuple[Tensor, dict[str, Any]]:
    """Two updates of toy weights. Returns the new weights, and the state of the first."""
    parameters = [nn.Parameter(weight.clone()) for weight in weights]
    optimizer = build_optimizer(parameters, config.model_copy(update={"lr": 0.1, "weight_decay": 0.0}))
    (group,) = optimizer.param_groups
    before = dict(group)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = parameter.detach().cos()
        optimizer.step()
    state = optimizer.state[parameters[0]]
    named = [name for name in OPTIMIZERS[config.optimizer].state if isinstance(state.get(name), Tensor)]
    lost = [name for name in state if name != "step" and not (name in named and state[name].shape == weights[0].shape)]
    lost += [name for name in group if name != "params" and group[name] != before.get(name)]
    if lost:
        raise UserError(
            f"The optimizer {config.optimizer} holds {', '.join(lost)}, which a checkpoint would lose. Its row in "
            "OPTIMIZERS must name all of its state but `step`, and each must be a tensor of its parameter's shape."
        )
    return torch.cat([parameter.detach().flatten() for parameter in parameters]), state


def checked_example_state(config: TrainingConfig, device: torch.device) -> dict[str, Any]:
    """The state that this optimizer keeps for a parameter. One that a run could not rely on is refused."""
    weights = torch.arange(1.0, 7.0, device=device)
    whole, state = _try_out([weights.view(2, 3)], config)
    in_pieces, _ = _try_out([weights[:4], weights[4:]], config)
    if not torch.allclose(whole, in_pieces):
        raise UserError(
            f"The optimizer {config.optimizer} does not update each weight by itself, so its result would depend on "
            "how ZeRO splits the weights. Choose another."
        )
    return state
