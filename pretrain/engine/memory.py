"""A device's memory: what a run needs, and the micro-batch that fits."""

import copy
import ctypes
import platform

import psutil
import torch

from polyenc_core.console import format_bytes
from polyenc_core.errors import UserError
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig
from pretrain.engine.job import ModelShape, Task
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.engine.zero.config import ZeroConfig
from pretrain.engine.zero.engine import DTYPES

# Beyond these sizes a device gets no faster.
LARGEST_MICRO_BATCH = {"cuda": 65_536, "cpu": 16_384}
_PROBE_TOKENS = 1024
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """glibc hands each large block back to the kernel, so every step on a CPU would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def state_bytes(shape: ModelShape, zero: ZeroConfig, ranks: int, config: TrainingConfig) -> float:
    """Weights, gradients and optimizer state on one device, with the copies that a step makes of them."""
    size = DTYPES[zero.precision].itemsize
    weights = size / ranks + size / 4 if zero.stage == 3 else size
    gradients = size + 4 / ranks if zero.stage >= 2 else size + 4
    moments = 4 * len(OPTIMIZERS[config.optimizer].state)
    optimizer = 0 if zero.offloads else (moments + 8) / ranks if zero.stage else moments
    return shape.parameters * (weights + gradients + optimizer)


def activation_bytes(shape: ModelShape, zero: ZeroConfig, recompute: bool, on_gpu: bool) -> float:
    """An estimate for one token."""
    # Without a fused kernel, attention keeps its probabilities, and a byte of dropout for each.
    attention = 0 if on_gpu else 1.25 * shape.longest_text * shape.width / 64
    layer = 20 * shape.width + attention
    layers = layer + shape.layers * shape.width if recompute else shape.layers * layer
    return layers * DTYPES[zero.precision].itemsize + shape.head_floats * 4


def _measure_activation_bytes(task: Task, zero: ZeroConfig, device: torch.device) -> float:
    module = copy.deepcopy(task.module).to(device, DTYPES[zero.precision]).train()
    small = max(_PROBE_TOKENS, task.shape.longest_text)
    peaks = []
    for tokens in (small, 2 * small, 4 * small):  # The first also allocates the gradients.
        torch.cuda.reset_peak_memory_stats(device)
        task.worst_case_loss(module, tokens).backward()
        peaks.append(torch.cuda.max_memory_allocated(device))
    del module
    torch.cuda.empty_cache()
    return max(1.0, (peaks[2] - peaks[1]) / (2 * small))


def fit_micro_batch(task: Task, zero: ZeroConfig, ranks: Ranks, config: TrainingConfig) -> int:
    """The most tokens that every rank can take in one pass."""
    shape, device, recompute = task.shape, ranks.device, config.activation_checkpointing
    if device.type == "cuda":
        per_token = activation_bytes(shape, zero, recompute, on_gpu=True)
        if zero.stage < 3:  # Measuring needs the whole model on the device.
            # With small probes the peak may lie in the weights' gradients, so the estimate is a floor.
            per_token = max(per_token, _measure_activation_bytes(task, zero, device))
        free = 0.8 * torch.cuda.mem_get_info(device)[0]  # The rest is for fragmentation and communication buffers.
    else:
        per_token = activation_bytes(shape, zero, recompute, on_gpu=False)
        free = 0.6 * psutil.virtual_memory().available / ranks.on_this_host
    needed = state_bytes(shape, zero, ranks.size, config)
    tokens = min(LARGEST_MICRO_BATCH[device.type], int((free - needed) / per_token) - shape.longest_text)

    def checked() -> int:
        if tokens < 1:
            raise UserError(
                f"The model needs about {format_bytes(needed + per_token * shape.longest_text)} on each rank, and "
                f"{format_bytes(free)} can be used. Try --set activation_checkpointing=true, a higher --zero-stage or "
                "a smaller model; or skip this check with --set micro_batch_tokens=N."
            )
        return tokens

    return min(ranks.on_each(checked))
