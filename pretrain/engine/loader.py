"""Loading steps in the background. A step's batch is a function of its number, so the loader has no state."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from polyenc_core.errors import explained
from polyenc_core.processes import die_with_parent
from pretrain.engine.cluster import stopping

PREFETCHED_STEPS = 4


class _Steps(Dataset[Any]):
    def __init__(self, load: Callable[[int], Any]) -> None:
        self._load = load

    def __getitem__(self, step: int) -> Any:
        try:
            return self._load(step)
        except Exception as raised:
            if (error := explained(raised)) is None:
                raise
            return error  # As a value, it keeps its message and lets the loop save before it stops.


def _start_worker(rank_process: int, _: int) -> None:
    stopping.ignore()
    # It shares its rank's sockets, so while it lives the other ranks cannot tell that this one has died.
    die_with_parent(rank_process)


@contextmanager
def loading(load: Callable[[int], Any], steps: range, workers: int) -> Iterator[Iterator[Any]]:
    """Each step's batch in turn, or the `UserError` that loading it met."""
    loader = DataLoader(
        _Steps(load),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        collate_fn=lambda batch: batch,
        worker_init_fn=partial(_start_worker, os.getpid()),
        prefetch_factor=PREFETCHED_STEPS if workers else None,
        multiprocessing_context="fork" if workers else None,
    )
    if workers:
        gc.collect()  # A forked process aborts if it frees garbage that holds a CUDA event or pinned memory.
    with stopping.held_back():
        batches: Any = iter(loader)
    try:
        yield batches
    finally:
        if workers:
            batches._shutdown_workers()
            for worker in batches._workers:
                worker.kill()  # One that is still downloading ignores the polite request.
