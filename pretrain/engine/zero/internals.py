"""Every reach past DeepSpeed's public interface. The engine's tests fence each; pyproject.toml bounds the version."""

import contextlib
import io
import itertools
import logging
import os
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.engine.zero.partitions import Partition

_QUIET = "POLYENC_QUIET" in os.environ
# DeepSpeed must take the device that we take, whatever the shell on a login node had set.
os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"
with contextlib.redirect_stdout(io.StringIO()):  # It greets on stdout, which is for results.
    import deepspeed
    from deepspeed import utils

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
    added = {"RANK", "WORLD_SIZE"} - os.environ.keys()
    os.environ.update({name: str(value) for name, value in wanted.items()})
    try:
        with contextlib.redirect_stdout(io.StringIO() if _QUIET else sys.stderr):
            return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    finally:
        for name in added:
            del os.environ[name]


def skip_exchange(engine: Any) -> None:
    """For one rank without buckets, which would copy all gradients into a buffer and back, to add nothing to them."""
    engine.enable_backward_allreduce = False


def batch_gradient_kernels(engine: Any) -> None:
    """DeepSpeed casts, adds, checks and measures each gradient by itself, in more kernels than the model launches."""
    zero = engine.optimizer
    if isinstance(zero, deepspeed.runtime.bf16_optimizer.BF16_Optimizer):
        zero.update_hp_grads = partial(_add_to_flat_gradients, zero)
        zero.get_grads_for_norm = lambda for_clipping=False: (
            zero.fp32_groups_gradients_flat if for_clipping else (zero.fp32_groups_gradients_flat, {})
        )
        zero.zero_grad = lambda: None  # Its step has cleared them already.
    elif engine.zero_optimization_stage() in (1, 2) and not zero.cpu_offload:
        # An overflow also shows in the norm, which DeepSpeed checks next.
        zero.check_overflow = lambda partition_gradients: None
        zero.get_grad_norm_direct = partial(_norm_of_norms, zero.get_grad_norm_direct)
        if engine.bfloat16_enabled():
            zero.allreduce_and_copy_with_multiple_ranks = partial(_reduce_into_partition, zero)


@torch.no_grad()
def _add_to_flat_gradients(zero: Any, clear_lp_grads: bool = False) -> None:
    """Add a pass's bf16 gradients to the step's fp32 sum."""
    for parameters, flat in zip(zero.bf16_groups, zero.fp32_groups_actual_gradients_flat, strict=True):
        flat.add_(torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).view(-1) for p in parameters]))
        for parameter in parameters:
            parameter.grad = None


def _norm_of_norms(measure: Any, gradients: list[Tensor], parameters: list[Tensor], **options: Any) -> Any:
    norms = torch._foreach_norm(list(gradients), 2, torch.float32)
    return measure([torch.stack(norms)], parameters, **options)


def _reduce_into_partition(
    zero: Any, pieces: list[Tensor], dtype: torch.dtype, *, bucket_ranks: Any, output_bucket: Any, **options: Any
) -> None:
    """Sum a bucket over the ranks. `output_bucket` has each piece's fp32 sum, or None where another rank owns it."""
    summed = zero.allreduce_bucket(pieces, dtype, **options).float().split([len(piece) for piece in pieces])
    if local := [number for number, output in enumerate(output_bucket) if output is not None]:
        torch._foreach_add_([output_bucket[number] for number in local], [summed[number] for number in local])


def check_zero_section(section: dict[str, Any]) -> None:
    """Raises pydantic's error for a key or value that DeepSpeed does not know."""
    deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**section)


def supports_fp16() -> bool:
    return bool(deepspeed.accelerator.get_accelerator().is_fp16_supported())


def _torch_optimizer(engine: Any) -> Any:
    """ZeRO wraps it, and may have built it anew."""
    return engine.optimizer.optimizer if engine.zero_optimization_stage() else engine.optimizer


def master_weights(engine: Any) -> list[Tensor]:
    """The fp32 tensors that this rank's optimizer updates."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [tensor for group in _torch_optimizer(engine).param_groups for tensor in group["params"]]


def describe_partitions(engine: Any) -> None:
    """Tell each group that lists `matrices` where they lie in its flat tensors."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    for number, group in enumerate(_torch_optimizer(engine).param_groups):
        if stage == 0 or not (matrices := group.get("matrices")):
            continue
        # fp16 has too little range for a gradient that is no longer scaled.
        exchange = torch.device(engine.device), torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
        if stage < 3:
            offsets, shapes = [p.storage_offset() for p in matrices], [p.shape for p in matrices]
            group["partitions"] = {group["params"][0]: Partition(offsets, shapes, False, *exchange)}
            continue
        group["partitions"] = {}
        for index, (flat, members) in enumerate(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)):
            if zero.sub_group_to_group_id[index] == number:
                offsets = [0, *itertools.accumulate(p.partition_numel() for p in members[:-1])]
                group["partitions"][flat] = Partition(offsets, [p.ds_shape for p in members], True, *exchange)


def create_optimizer_state(engine: Any, example: dict[str, Any], updates: int) -> None:
    """Optimizers create their state at the first step, which is too late for filling it in."""
    optimizer = _torch_optimizer(engine)
    for flat in master_weights(engine):
        state = optimizer.state[flat] = {name: torch.zeros_like(flat) for name in example if name != "step"}
        if isinstance(step := example.get("step"), Tensor):
            # A counter that is kept on the GPU moves to the host with an offloaded parameter.
            state["step"] = torch.full_like(step, updates, device=flat.device if flat.is_cpu else step.device)
        elif step is not None:
            state["step"] = type(step)(updates)
    link_optimizer_state(engine)


def link_optimizer_state(engine: Any) -> None:
    """Stages 1 and 2 link parameters to their moments after the first group's step, and so miss the second group's."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def get_full(engine: Any, parameter: Tensor, moment: str | None = None) -> Tensor:
    """A trained parameter's fp32 value, or one of its moments. Every rank must call this."""
    if engine.zero_optimization_stage() == 0:
        full = _torch_optimizer(engine).state[parameter][moment] if moment else parameter
    elif moment:
        full = utils.safe_get_full_optimizer_state(parameter, moment)
    else:
        full = utils.safe_get_full_fp32_param(parameter)
    return torch.as_tensor(full).detach()


def set_full(engine: Any, parameter: Tensor, value: Tensor, moment: str | None = None) -> None:
    stage = engine.zero_optimization_stage()
    if stage == 0:
        get_full(engine, parameter, moment).copy_(value)
    elif stage == 3:
        # The setter for whole tensors fails on sizes that the number of ranks does not divide.
        size, rank = parameter.ds_tensor.ds_numel, torch.distributed.get_rank()  # type: ignore[attr-defined]
        local = value.flatten()[rank * size : (rank + 1) * size]
        local = nn.functional.pad(local, (0, size - len(local)))
        if moment:
            utils.safe_set_local_optimizer_state(parameter, local, moment)
        else:
            utils.safe_set_local_fp32_param(parameter, local)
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
