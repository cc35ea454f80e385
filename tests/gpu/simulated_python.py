"""A stand-in for the interpreter, with as many simulated GPUs as CUDA_VISIBLE_DEVICES names: none if it is unset.

    CUDA_VISIBLE_DEVICES=0,1 python -m tests.gpu.simulated_python -P -m polyenc pretrain ...

It takes `-m MODULE`, `-c CODE` or a script. A process that used a GPU ends by printing its counters to stderr.
"""

import atexit
import os
import runpy
import sys
from pathlib import Path

# It starts from any folder, as in: polyenc submit --set python=shlex.join(COMMAND)
COMMAND = [sys.executable, "-P", str(Path(__file__).resolve())]


def _simulate():
    from polyenc.cli import _quieten_libraries
    from polyenc_core import processes

    if "--verbose" not in sys.argv:
        _quieten_libraries()  # The simulation imports them before the command could do this.
    own_command = processes.own_command
    processes.own_command = lambda argv: [*COMMAND, *own_command(argv)[1:]]  # For the ranks that `--nproc` starts.

    from tests.gpu import counters, simulated

    simulated.install()
    atexit.register(counters.print_totals)


def main(args):
    while args[0] in ("-P", "-u"):
        del args[0]
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        _simulate()
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    elif args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(args[1], {"__name__": "__main__"})
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    main(sys.argv[1:])
