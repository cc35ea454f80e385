"""Real processes for tests, forked from a server that has already imported torch, transformers and DeepSpeed.

That takes a launch from ten seconds to a fraction of one. Tests of start-up itself use `subprocess`.
Only a child that is started with `gpu=True` sees a GPU.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.gpu import choice

# It only ends what hangs. A cold start or a compilation on a busy machine takes minutes.
TIME_LIMIT = 600

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])
# DeepSpeed chooses its accelerator when it is imported, so the simulated GPU needs a server of its own.
_SIMULATING_SERVER = forkserver.ForkServer()
_SIMULATING_SERVER.set_forkserver_preload(["tests.gpu.preloaded"])


@dataclass
class Ended:
    code: int
    out: str
    err: str
    value: object = None


def _in_child(folder, env, cwd, call):
    gc.freeze()  # A collection would copy every page that the child shares with the server.
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, name, mode in ((0, "in", "rb"), (1, "out", "ab"), (2, "err", "ab")):
        with (folder / name).open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    import torch

    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))
    function, args = pickle.loads(call)  # Only now, since the function's module may look for GPUs as it is imported.
    try:
        value = function(*args)
    except Exception:
        traceback.print_exc()
        sys.exit(70)
    (folder / "value").write_bytes(pickle.dumps(value))
    sys.exit(value if function is _command else 0)


def _command(*argv):
    from polyenc.cli import main

    return main([str(argument) for argument in argv])


def with_nobody_reading(descriptor, *argv):
    """For `started`: a command whose output goes to a pipe that its reader has left, as `head` does."""
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, descriptor)
    sys.stdout, sys.stderr = (open(number, "w", closefd=False) for number in (1, 2))  # noqa: SIM115
    return _command(*argv)


def _start_process(gpu, *args):
    # CUDA does not survive a fork, and any library may initialise it. So CUDA itself gets a new interpreter.
    context = multiprocessing.get_context("spawn") if gpu and not choice.IS_SIMULATED else _CONTEXT
    process, server = context.Process(target=_in_child, args=args), _SIMULATING_SERVER if gpu else forkserver
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        process.start()
    return process


class Child:
    def __init__(self, folder, function, args, env, cwd, stdin, gpu=False):
        self._folder = folder
        folder.mkdir()
        for name, text in (("in", stdin), ("out", ""), ("err", "")):
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        self.process = _start_process(gpu, folder, env, cwd, pickle.dumps((function, args)))
        self.pid = self.process.pid

    def read(self, name):
        return (self._folder / name).read_text(errors="replace")

    def wait(self, seconds=TIME_LIMIT):
        self.process.join(seconds)
        assert self.process.exitcode is not None, f"Still running after {seconds:.0f} s:\n{self.read('err')}"
        value = self._folder / "value"
        result = pickle.loads(value.read_bytes()) if value.exists() else None
        return Ended(self.process.exitcode, self.read("out"), self.read("err"), result)


@contextmanager
def started(function, *args, ranks=1, env=None, cwd=None, stdin="", gpu=False):
    """`function(*args)` in a child for each rank, placed as `--nproc` places them. None outlives the block."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inherited = choice.environment_with_gpus() if gpu else os.environ
        shared = {**inherited, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        children = []
        for rank in map(str, range(ranks)):
            meeting = {"WORLD_SIZE": str(ranks), "POLYENC_RENDEZVOUS": str(folder / "rendezvous")}
            placement = {"RANK": rank, "LOCAL_RANK": rank, **meeting} if ranks > 1 else {}
            child = Child(folder / rank, function, args, {**shared, **placement}, cwd or Path.cwd(), stdin, gpu)
            stack.callback(child.process.join)
            stack.callback(child.process.kill)
            children.append(child)
        yield children


def start_polyenc(*argv, **options):
    return started(_command, *argv, **options)


def wait_for_all(children, seconds=TIME_LIMIT):
    deadline = time.monotonic() + seconds
    return [child.wait(max(0.1, deadline - time.monotonic())) for child in children]


def on_ranks(count, function, *args, seconds=TIME_LIMIT, **options):
    """Each rank's result of `function(*args)`, which must stand at the top level of a module."""
    with started(function, *args, ranks=count, **options) as children:
        ended = wait_for_all(children, seconds)
    assert all(rank.code == 0 for rank in ended), "\n".join(rank.err for rank in ended)
    return [rank.value for rank in ended]


def polyenc(*argv, expect=0, **options):
    """Run a command to its end, and check its exit code."""
    with start_polyenc(*argv, **options) as children:
        ended = wait_for_all(children)
    out, err = "".join(rank.out for rank in ended), "".join(rank.err for rank in ended)
    assert [rank.code for rank in ended] == [expect] * len(ended), out + err
    assert "Traceback" not in err, err
    return Ended(expect, out, err)


def refusal(*argv, **options):
    """The one message of a command that must fail as a user's mistake."""
    err = polyenc(*argv, expect=2, **options).err
    assert err.count("error: ") == 1, err
    return err[err.index("error: ") :]


# A model whose scores are those of its trained head, as the paper has them.
ONLY_NEURAL = ("--set", "lexical=false", "--set", "passages=false", "--set", "start_competes=false")
