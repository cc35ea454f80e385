"""The device to use: unless one is named, a GPU if there is one, and never a CPU in place of one that fails."""

import os
import re
from pathlib import Path

import torch

from polyenc_core.errors import UserError, first_line

_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_BUILDS = "pytorch.org/get-started/locally"
# By a word of the reason. pip's choice of torch is built for CUDA 13.
_CURES = {
    "too old": f"Install torch's CUDA 12.6 build from {_BUILDS}; it runs on any driver from 525 on. CUDA 13 needs 580.",
    "no kernels": f"Install another build from {_BUILDS}: CUDA 12.6 for a V100 or older, CUDA 13 for Blackwell.",
    "CPUs only": f"Install a CUDA build from {_BUILDS}.",
    "": "Check that nvidia-smi shows the GPU, and in a container that it was started with --nv or --gpus.",
}


def _has_kernels(major: int, minor: int) -> bool:
    """A binary (sm) runs within its generation, and PTX (compute) on any later GPU too."""
    built = [re.findall(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    return not any(built) or any(
        (int(its_major), int(its_minor)) <= (major, minor) and (kind == "compute" or int(its_major) == major)
        for ((kind, its_major, its_minor),) in built
    )


def _gpu_problem(index: int) -> str | None:
    """Why torch cannot compute on this GPU. `is_available` says yes to a GPU or a driver that is too old."""
    try:
        torch.cuda.init()
    except AssertionError:
        return "it is built for CPUs only"
    except RuntimeError as error:
        return first_line(error).partition(". ")[0].removesuffix(".")
    index = min(index, torch.cuda.device_count() - 1)  # Slurm may show each task only its own GPU.
    if not _has_kernels(*(capability := torch.cuda.get_device_capability(index))):
        return f"it has no kernels for the {torch.cuda.get_device_name(index)}, sm_{capability[0]}{capability[1]}"
    return None


def _unusable(given: str, problem: str) -> UserError:
    cure = next(cure for word, cure in _CURES.items() if word in problem)
    return UserError(
        f"{given}, but torch {torch.__version__} cannot use it: {problem}. {cure} To run on CPUs, start the command "
        "with `env CUDA_VISIBLE_DEVICES=`."
    )


def default_device(index: int = 0) -> torch.device:
    """`index` is the GPU to check."""
    env = os.environ
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return torch.device("cpu")
    if not (problem := _gpu_problem(index)):
        return torch.device("cuda")
    # A step that asks for no GPUs still inherits its job's variable.
    if env.get("SLURM_STEP_GPUS") or (env.get("SLURM_JOB_GPUS") and "SLURM_STEP_ID" not in env):
        raise _unusable("Slurm gave this job a GPU", problem)
    has_driver = torch.version.cuda and _NVIDIA_DRIVER.exists()
    if "SLURM_JOB_ID" not in env and has_driver and "No CUDA GPUs are available" not in problem:
        raise _unusable("This machine has a GPU", problem)
    return torch.device("cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return default_device()
    try:
        device = torch.device(name)
        if device.type == "cuda" and (problem := _gpu_problem(device.index or 0)):
            raise _unusable(f"The device '{name}' is a GPU", problem)
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"The device '{name}' cannot be used ({first_line(error)[:100]}). Choose cpu, or a GPU such as cuda:0."
        ) from None
