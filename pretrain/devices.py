"""The device to use when none is named: a GPU if there is one, and never a CPU in place of a GPU that fails."""

import os
from pathlib import Path

import torch

from polyenc_core.errors import UserError, first_line

_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def _why_no_gpu() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return "it is built for CPUs only"
    try:
        torch.cuda.init()  # `is_available` gives the reason only once, as a warning.
    except RuntimeError as error:
        return first_line(error).removesuffix(".")
    return "it finds none"


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    env = os.environ
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return torch.device("cpu")
    # A step that asks for no GPUs still inherits its job's variable.
    if env.get("SLURM_STEP_GPUS") or (env.get("SLURM_JOB_GPUS") and "SLURM_STEP_ID" not in env):
        given = "Slurm gave this job a GPU"
    elif (
        "SLURM_JOB_ID" not in env
        and torch.version.cuda
        and _NVIDIA_DRIVER.exists()
        and "No CUDA GPUs are available" not in _why_no_gpu()
    ):
        given = "This machine has a GPU"
    else:
        return torch.device("cpu")
    raise UserError(
        f"{given}, but torch {torch.__version__} cannot use it: {_why_no_gpu()}. Install a build of torch for the "
        "CUDA version that nvidia-smi shows. To run on CPUs, start the command with `env CUDA_VISIBLE_DEVICES=`."
    )
