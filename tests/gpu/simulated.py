"""A simulated GPU, on which polyenc and DeepSpeed take their CUDA branches without a card.

It computes real values, refuses mixed devices, NumPy views of GPU tensors and CPU tensors in NCCL, and counts host
syncs and collectives. Only the thread that installed it sees it. Launches, memory and compiled code are the business
of the null GPU, in tests/cuda.
"""

import importlib
import sys

import torch

from tests.gpu import cuda, device, flash, nccl


def install(gpus=1):
    """For the rest of this process. CUDA_VISIBLE_DEVICES says how many GPUs there are, or else `gpus` does."""
    if "deepspeed" in sys.modules:
        raise RuntimeError("DeepSpeed has chosen its accelerator already. Install the simulated GPU before it.")
    for name in ("torch._dynamo", "transformers.modeling_utils"):  # Their imports need the real torch.cuda.
        importlib.import_module(name)
    flash.install()
    cuda.install(gpus)
    nccl.install()
    device.install()
    # In fp32, MFU is a share of what a product of 8,192 rows reaches. Measuring that here would take minutes.
    timing = importlib.import_module("pretrain.timing")
    peak_flops = timing.peak_flops
    timing.peak_flops = lambda place, dtype, *rest: peak_flops(
        place, torch.bfloat16 if place.type == "cuda" else dtype, *rest
    )
