"""Doing the pieces of a stage on all cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from polyenc_core.console import ProgressBar
from polyenc_core.errors import RunFailed
from polyenc_core.processes import die_with_parent, usable_cores
from shards.build.workspace import Workspace

Work = Callable[[Workspace, Any], None]

_worker_workspace: Workspace


def _start_worker(workspace: Workspace, parent: int, threads: int) -> None:
    global _worker_workspace
    _worker_workspace = workspace
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    limit_tokenizer_threads(threads)
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()


def _work(function: Work, item: object) -> None:
    function(_worker_workspace, item)


def limit_tokenizer_threads(count: int) -> None:
    """This counts only before the process first tokenizes."""
    os.environ["RAYON_NUM_THREADS"] = str(count)


def _in_processes(function: Work, workspace: Workspace, items: Sequence[Any], cores: int, bar: ProgressBar) -> None:
    workers = min(cores, len(items))
    context = multiprocessing.get_context("spawn")  # The tokenizer's threads do not survive a fork.
    earlier = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, context, _start_worker, (workspace, os.getpid(), cores // workers)) as pool:
        try:
            for future in as_completed([pool.submit(_work, function, item) for item in items]):
                future.result()
                bar.advance()
        except BaseException:
            for process in set(multiprocessing.active_children()) - earlier:
                process.kill()
            raise


def on_all_cores(label: str, function: Work, workspace: Workspace, items: Sequence[Any]) -> None:
    cores = workspace.config.workers or usable_cores()
    try:
        with ProgressBar(label, len(items)) as bar:
            if min(cores, len(items)) > 1:
                _in_processes(function, workspace, items, cores, bar)
                return
            for item in items:
                function(workspace, item)
                bar.advance()
    except (BrokenProcessPool, MemoryError):
        raise RunFailed(
            "A worker process was killed, or ran out of memory. "
            "Run the command again with more memory, or with fewer workers (--set workers=N)."
        ) from None
