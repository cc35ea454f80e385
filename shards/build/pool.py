"""Doing the pieces of a stage on all cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from polyenc_core.console import ProgressBar
from polyenc_core.errors import RunFailed
from polyenc_core.processes import die_with_parent, usable_cores
from polyenc_core.retries import retrying
from shards.build.workspace import Workspace

# The tokenizer's threads do not survive a fork.
_CONTEXT = multiprocessing.get_context("spawn")


@dataclass
class Worker:
    """The context in which a piece of work runs."""

    workspace: Workspace
    cores: int
    _advance: Callable[[float], None]
    _reported: float = 0

    def report(self, done: float) -> None:
        """How much of this piece is done, in the unit of its size."""
        self._advance(done - self._reported)
        self._reported = done


Work = Callable[[Worker, Any], None]

# Of a process in the pool: the workspace, its cores, and the progress that all of them share.
_worker_state: tuple[Workspace, int, Any]


def _follow(parent: int) -> None:
    """The parent decides what a signal means, which a terminal or Slurm sends to all."""
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


def _start_worker(workspace: Workspace, parent: int, cores: int, progress: Any) -> None:
    global _worker_state
    _worker_state = workspace, cores, progress
    _follow(parent)
    limit_tokenizer_threads(cores)
    os.environ["TOKENIZERS_PARALLELISM"] = str(cores > 1).lower()


def _do(function: Work, worker: Worker, item: object, size: float) -> None:
    retrying(lambda: function(worker, item))
    worker.report(size)


def _do_in_pool(function: Work, item: object, size: float) -> None:
    workspace, cores, progress = _worker_state

    def advance(amount: float) -> None:
        with progress.get_lock():
            progress.value += amount

    _do(function, Worker(workspace, cores, advance), item, size)


def limit_tokenizer_threads(count: int) -> None:
    """This counts only before the process first tokenizes."""
    os.environ["RAYON_NUM_THREADS"] = str(count)


def _serve(parent: int, serve: Callable[[Connection], None], pipe: Connection) -> None:
    _follow(parent)
    serve(pipe)


@contextmanager
def helper_processes(count: int, serve: Callable[[Connection], None]) -> Iterator[list[Connection]]:
    """A pipe to each of `count` processes that run `serve`."""
    pipes, processes = [], []
    try:
        for _ in range(count):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(os.getpid(), serve, theirs))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        yield pipes
    except (EOFError, BrokenPipeError, ConnectionResetError):
        raise _worker_lost() from None
    finally:
        for process in processes:
            process.kill()
            process.join()


def _worker_lost() -> RunFailed:
    return RunFailed(
        "A worker process was killed, or ran out of memory. "
        "Run the command again with more memory, or with fewer workers (--set workers=N)."
    )


def _in_processes(
    function: Work, workspace: Workspace, sizes: dict[Any, float], cores: int, advance: Callable[[float], None]
) -> None:
    workers, progress, shown = min(cores, len(sizes)), _CONTEXT.Value("d", 0.0), 0.0
    earlier = set(multiprocessing.active_children())
    start = (workspace, os.getpid(), cores // workers, progress)
    with ProcessPoolExecutor(workers, _CONTEXT, _start_worker, start) as pool:
        try:
            running = {pool.submit(_do_in_pool, function, *piece) for piece in sizes.items()}
            while running:
                ended, running = wait(running, 0.5, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                now = progress.get_obj().value  # Without the lock, which a killed worker may hold.
                advance(now - shown)
                shown = now
        except BaseException:
            for process in set(multiprocessing.active_children()) - earlier:
                process.kill()
            raise


def on_all_cores(
    label: str, function: Work, workspace: Workspace, items: Sequence[Any], size: Callable[[Any], float] = lambda _: 1
) -> None:
    """A piece is retried after a transient storage error."""
    cores, sizes = workspace.config.workers or usable_cores(), {item: size(item) for item in items}
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        bar.advance(round(done + amount) - round(done))
        done += amount

    try:
        with ProgressBar(label, round(sum(sizes.values()))) as bar:
            if min(cores, len(items)) > 1:
                _in_processes(function, workspace, sizes, cores, advance)
                return
            for item in items:
                _do(function, Worker(workspace, cores, advance), item, sizes[item])
    except (BrokenProcessPool, MemoryError):
        raise _worker_lost() from None
