"""Every reach past DeepSpeed's public interface. The engine's tests fence each; pyproject.toml bounds the version."""

import contextlib
import io
import logging
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_QUIET = "POLYENC_QUIET" in os.environ
if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
with contextlib.redirect_stdout(io.StringIO()):  # It greets on stdout, which is for results.
    import deepspeed
    from deepspeed import utils

VERSION: str = deepspeed.__version__
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def initialize(
    module: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any], device: torch.device
) -> Any:
    utils.logger.setLevel(logging.ERROR if _QUIET else logging.INFO)
    for handler in utils.logger.handlers:
        handler.setStream(sys.stderr)
    if device.type == "cpu":
        # Otherwise it probes every op with the compiler, then spends a minute on building one for shared memory.
        deepspeed.ops.__compatible_ops__ = {}
    # It would clone the process group, and the clone would not have our time limit.
    utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
    # DeepSpeed reads these even when the process group exists, and without them asks for MPI.
    wanted = {
        "RANK": torch.distributed.get_rank(),
        "WORLD_SIZE": torch.distributed.get_world_size(),
        "LOCAL_RANK": device.index or 0,
    }
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update({name: str(value) for name, value in wanted.items()})
    try:
        with contextlib.redirect_stdout(io.StringIO() if _QUIET else sys.stderr):
            return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    finally:
        for name in ("RANK", "WORLD_SIZE"):
            if before[name] is None:
                del os.environ[name]


def skip_exchange(engine: Any) -> None:
    """For stage 0 on one rank, which would copy all gradients into one buffer and back, to add nothing to them."""
    engine.enable_backward_allreduce = False


def save_sharded(engine: Any, folder: Path, tag: str) -> None:
    """DeepSpeed's own checkpoint. A failed write is raised only after its barriers, where the other ranks wait."""
    write, failures = engine.checkpoint_engine.save, []

    def write_or_note(state_dict: Any, path: str) -> None:
        try:
            write(state_dict, path)
        except (OSError, RuntimeError) as error:
            failures.append(error)

    engine.checkpoint_engine.save = write_or_note
    engine._copy_recovery_script = lambda _: None  # `polyenc export` does that job.
    try:
        engine.save_checkpoint(str(folder), tag, client_state={}, save_latest=False)
    finally:
        del engine.checkpoint_engine.save
    if failures:
        raise failures[0]


def check_zero_section(section: dict[str, Any]) -> None:
    """Raises pydantic's error for a key or value that DeepSpeed does not know."""
    deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**section)


def supports_fp16() -> bool:
    return bool(deepspeed.accelerator.get_accelerator().is_fp16_supported())


def _flat_parameters(engine: Any) -> list[Tensor]:
    """The fp32 tensors that the optimizer really updates."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [tensor for group in engine.basic_optimizer.param_groups for tensor in group["params"]]


def updates_taken(engine: Any) -> int:
    """The optimizer's own count, which leaves out the steps that fp16 skipped."""
    state = engine.basic_optimizer.state.get(_flat_parameters(engine)[0], {})
    return int(state.get("step", 0))


def create_optimizer_state(engine: Any, moments: tuple[str, ...], updates: int) -> None:
    """Optimizers create their state at the first step, which is too late for filling it in."""
    optimizer = engine.basic_optimizer
    for flat in _flat_parameters(engine):
        step = torch.tensor(float(updates), device=flat.device if optimizer.defaults.get("fused") else "cpu")
        optimizer.state[flat] = {"step": step, **{name: torch.zeros_like(flat) for name in moments}}
    link_optimizer_state(engine)


def link_optimizer_state(engine: Any) -> None:
    """Stages 1 and 2 link parameters to their moments after the first group's step, and so miss the second group's."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def get_full(engine: Any, parameter: Tensor, moment: str | None = None) -> Tensor:
    """A trained parameter's fp32 value, or one of its moments. Every rank must call this."""
    if engine.zero_optimization_stage() == 0:
        full = engine.basic_optimizer.state[parameter][moment] if moment else parameter
    else:
        full = (
            utils.safe_get_full_optimizer_state(parameter, moment)
            if moment
            else utils.safe_get_full_fp32_param(parameter)
        )
    return torch.as_tensor(full).detach()


def set_full(engine: Any, parameter: Tensor, value: Tensor, moment: str | None = None) -> None:
    stage = engine.zero_optimization_stage()
    if stage == 0:
        get_full(engine, parameter, moment).copy_(value)
    elif stage == 3:
        # The setter for whole tensors fails on sizes that the number of ranks does not divide.
        size, rank = parameter.ds_tensor.ds_numel, torch.distributed.get_rank()  # type: ignore[attr-defined]
        own = value.flatten()[rank * size : (rank + 1) * size]
        own = nn.functional.pad(own, (0, size - len(own)))
        if moment:
            utils.safe_set_local_optimizer_state(parameter, own, moment)
        else:
            utils.safe_set_local_fp32_param(parameter, own)
    elif moment:
        utils.safe_set_full_optimizer_state(parameter, value, moment)
    else:
        utils.safe_set_full_fp32_param(parameter, value)


def scaler_state(engine: Any) -> dict[str, float]:
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return {name: getattr(scaler, name) for name in _SCALER_FIELDS} if getattr(scaler, "dynamic", False) else {}


def set_scaler_state(engine: Any, state: dict[str, float]) -> None:
    for name in state.keys() & scaler_state(engine).keys():
        setattr(engine.optimizer.loss_scaler, name, state[name])
