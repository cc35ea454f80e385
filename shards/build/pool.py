"""Doing the pieces of a stage on all cores."""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from polyenc_core.console import ProgressBar
from polyenc_core.errors import RunFailed, explained
from polyenc_core.processes import die_with_parent, usable_cores
from polyenc_core.retries import retrying
from shards.build.workspace import Workspace

# The tokenizer's threads do not survive a fork.
_CONTEXT = multiprocessing.get_context("spawn")
_WORKER_LOST = (
    "A worker process was killed, or ran out of memory. "
    "Run the command again with more memory, or with fewer workers (--set workers=N)."
)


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


def limit_tokenizer_threads(count: int) -> None:
    """This counts only before the process first tokenizes."""
    os.environ["RAYON_NUM_THREADS"] = str(count)


def _serve(parent: int, serve: Callable[[Connection], None], pipe: Connection) -> None:
    die_with_parent(parent)
    # The parent decides what a signal means, which a terminal or Slurm sends to all.
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    try:
        serve(pipe)
    except Exception as error:
        if not explained(error):
            error.add_note(traceback.format_exc())  # Pickling drops the traceback.
        pipe.send(explained(error) or error)
        pipe.recv()  # It may have failed before its first piece, which is on its way.


def received(pipe: Connection) -> Any:
    """A helper process's next message. Its error is raised here."""
    if isinstance(message := pipe.recv(), Exception):
        raise message
    return message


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
        raise RunFailed(_WORKER_LOST) from None
    finally:
        for process in processes:
            process.kill()
            process.join()


def _do(function: Work, worker: Worker, item: object, size: float) -> None:
    retrying(lambda: function(worker, item))
    worker.report(size)


def _do_pieces(function: Work, workspace: Workspace, cores: int, pipe: Connection) -> None:
    """Sends its progress, and None whenever it is ready for a piece."""
    limit_tokenizer_threads(cores)
    os.environ["TOKENIZERS_PARALLELISM"] = str(cores > 1).lower()
    while True:
        pipe.send(None)
        _do(function, Worker(workspace, cores, pipe.send), *pipe.recv())


def _deal(pieces: deque[tuple[Any, float]], pipes: list[Connection], advance: Callable[[float], None]) -> None:
    busy = set(pipes)
    while busy:
        for pipe in cast(list[Connection], wait(busy)):
            if (amount := received(pipe)) is not None:
                advance(amount)
            elif pieces:
                pipe.send(pieces.popleft())
            else:
                busy.remove(pipe)


def on_all_cores(
    label: str, function: Work, workspace: Workspace, items: Sequence[Any], size: Callable[[Any], float] = lambda _: 1
) -> None:
    """A piece is retried after a transient storage error."""
    cores, pieces = workspace.config.workers or usable_cores(), deque((item, size(item)) for item in items)
    workers, done = min(cores, len(pieces)), 0.0

    def advance(amount: float) -> None:
        nonlocal done
        bar.advance(round(done + amount) - round(done))
        done += amount

    try:
        with ProgressBar(label, round(sum(map(size, items)))) as bar:
            if workers <= 1:
                for piece in pieces:
                    _do(function, Worker(workspace, cores, advance), *piece)
                return
            with helper_processes(workers, partial(_do_pieces, function, workspace, cores // workers)) as pipes:
                _deal(pieces, pipes, advance)
    except MemoryError:
        raise RunFailed(_WORKER_LOST) from None
