"""Run any command, and every Python process that it starts, on a stand-in GPU.

    python -m tests.gpu.stand_in simulated|null COMMAND...

There are as many GPUs as CUDA_VISIBLE_DEVICES names, or one.
"""

import os
import sys
from pathlib import Path

KIND = "POLYENC_STAND_IN"
_ROOT = Path(__file__).resolve().parents[2]


def environment(kind):
    from tests.cuda import null_gpu

    paths = os.pathsep.join(map(str, [_ROOT / "tests/gpu/startup", _ROOT]))
    return {KIND: kind, "PYTHONPATH": paths, **(null_gpu.environment() if kind == "null" else {})}


def python(kind):
    """A command for this interpreter, which sees no GPU unless CUDA_VISIBLE_DEVICES names one."""
    return ["env", *(f"{name}={value}" for name, value in environment(kind).items()), sys.executable]


def install(kind):
    """startup/sitecustomize.py calls this in each process that sees a GPU."""
    from polyenc.cli import _quieten_libraries

    if "--verbose" not in sys.orig_argv:
        _quieten_libraries()  # They are imported here, before the command could do this.
    if kind == "null":
        from tests.cuda import null_gpu

        null_gpu.install()
    else:
        import atexit

        from tests.gpu import counters, simulated

        simulated.install()
        atexit.register(counters.print_totals)
    # polyenc looks for the driver before it spends seconds on importing torch.
    exists = Path.exists
    Path.exists = lambda path, **options: str(path) == "/dev/nvidiactl" or exists(path, **options)


if __name__ == "__main__":
    os.execvpe(sys.argv[2], sys.argv[2:], {"CUDA_VISIBLE_DEVICES": "0", **os.environ, **environment(sys.argv[1])})
