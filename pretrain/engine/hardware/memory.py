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

# A CPU gets no faster beyond this. A GPU takes the largest recipe's batch whole, since in-batch negatives that take
# several passes cost a second forward pass.
LARGEST_MICRO_BATCH = {"cuda": 163_840, "cpu": 16_384}
_PROBE_TOKENS = (2048, 8192, 32_768)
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
    attention = 0 if on_gpu and not shape.is_padded else 1.25 * shape.longest_text * shape.width / 64
    layer = 20 * shape.width + attention
    layers = layer + shape.layers * shape.width if recompute else shape.layers * layer
    return layers * DTYPES[zero.precision].itemsize + shape.head_floats * 4


def _measure_activation_bytes(task: Task, zero: ZeroConfig, device: torch.device, free: float) -> float:
    """For one token, from the largest probe that is sure to fit. A pass's fixed costs count too, so it errs high."""
    module, longest = copy.deepcopy(task.module).to(device, DTYPES[zero.precision]).train(), task.shape.longest_text

    def per_token(tokens: int, length: int) -> float:
        lengths, before = [longest, *[length] * max(1, tokens // length)], torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        task.probe_loss(module, lengths).backward()
        return (torch.cuda.max_memory_allocated(device) - before) / sum(lengths)

    # Padded attention grows with the texts' length. The fused kernels' buffers, and some heads', with their number.
    text_lengths = [longest] if task.shape.is_padded else [longest, max(2, longest // 8)]
    with torch.random.fork_rng([device]):
        measured = per_token(0, longest)  # This one also allocates the gradients.
        for tokens in _PROBE_TOKENS:
            if 0 < measured * (tokens + longest) < free:
                measured = max(per_token(tokens, length) for length in text_lengths)
    return measured


def fit_micro_batch(task: Task, zero: ZeroConfig, ranks: Ranks, config: TrainingConfig) -> int:
    """The most tokens that every rank can take in one pass, with the padding if there is any."""
    shape, device = task.shape, ranks.device
    per_token = activation_bytes(shape, zero, config.activation_checkpointing, on_gpu=device.type == "cuda")
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = 0.85 * torch.cuda.mem_get_info(device)[0]  # The rest is for fragmentation and communication buffers.
        # Measuring needs the whole model and its gradients on the device, which under ZeRO-3 may be too much.
        spare = free - 2 * shape.parameters * DTYPES[zero.precision].itemsize
        if spare > 4 * per_token * shape.longest_text:
            per_token = _measure_activation_bytes(task, zero, device, spare) or per_token
            torch.cuda.empty_cache()
    else:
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
