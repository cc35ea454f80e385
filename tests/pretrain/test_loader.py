"""The processes that load batches."""

import gc
import os
import weakref

from pretrain.engine.loader import loading
from tests.processes import on_ranks


def garbage_is_freed_by_the_rank():
    class Cycle:
        def __init__(self):
            self.itself = self

    def load(_step):
        gc.collect()
        return freed_by

    freed_by = []
    gc.disable()
    weakref.finalize(Cycle(), lambda: freed_by.append(os.getpid()))
    with loading(load, range(1), workers=1) as batches:
        return next(batches) == [os.getpid()]


def test_a_loader_inherits_no_garbage_since_it_cannot_free_what_cuda_holds():
    assert on_ranks(1, garbage_is_freed_by_the_rank) == [True]
