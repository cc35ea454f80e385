"""Which GPU the tests use: by POLYENC_TEST_GPU the simulated one, the null one of tests/cuda, or the real one."""

import os

_CHOICE = os.environ.get("POLYENC_TEST_GPU", "simulated")
if _CHOICE not in ("real", "null", "simulated"):
    raise ValueError(f"POLYENC_TEST_GPU is '{_CHOICE}'. Set it to real, null or simulated.")
IS_REAL, IS_NULL, IS_SIMULATED = (name == _CHOICE for name in ("real", "null", "simulated"))
# Keeps CUDA_VISIBLE_DEVICES as pytest was given it, also for pytest-xdist's workers.
_GIVEN = "POLYENC_TEST_VISIBLE_DEVICES"


def hide_gpus():
    """From pytest and all that it starts, so that the CPU tests hold on any machine."""
    os.environ.setdefault(_GIVEN, os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def environment_with_gpus():
    """For a process of a GPU test. Like most compute nodes, it cannot reach the Hub."""
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    env.pop("DS_ACCELERATOR", None)
    visible = env.pop("CUDA_VISIBLE_DEVICES", "all")
    visible = env.get(_GIVEN, visible) if IS_REAL else "0,1"
    return env if visible == "all" else {**env, "CUDA_VISIBLE_DEVICES": visible}
