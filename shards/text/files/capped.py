"""Running a reader in a process with a memory cap. A few kilobytes of Parquet or a workbook can ask for gigabytes."""

import faulthandler
import gc
import os
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil

from polyenc_core.console import format_bytes
from polyenc_core.errors import UserError, first_line

Item = TypeVar("Item")
BASE_BYTES = 512 * 2**20
BYTES_PER_STORED_BYTE = 50


def _send_items(items: Iterator[object], path: Path, if_unreadable: str, cap: int, pipe: Connection) -> NoReturn:
    """Items, and then None or an exception. If memory runs out, nothing more."""
    try:
        gc.freeze()  # The parent's garbage may hold CUDA's objects, which a forked process cannot free.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust and C++ print before they abort.
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit = psutil.Process().memory_info().vms + cap
        with suppress(ValueError):  # The user's limit is lower.
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for item in items:
            pipe.send(item)
        pipe.send(None)
    except MemoryError:
        pass
    except (UserError, OSError) as error:
        pipe.send(error)
    except BaseException as error:  # Each parser raises other kinds, and a panic in Rust is no Exception.
        pipe.send(UserError(f"{path} is cut short, damaged or too large ({first_line(error)}). {if_unreadable}"))
    finally:
        os._exit(0)


def read_capped(items: Iterator[Item], path: Path, if_unreadable: str, if_too_large: str) -> Iterator[Item]:
    """Run a generator that reads `path`, and has not started. The two texts are the cures that an error gives."""
    cap = BASE_BYTES + BYTES_PER_STORED_BYTE * path.stat().st_size
    receiving, sending = Pipe(duplex=False)
    # A fork costs milliseconds, where a new interpreter would import the parser again for each look at each file.
    if (child := os.fork()) == 0:
        receiving.close()
        _send_items(items, path, if_unreadable, cap, sending)
    sending.close()
    try:
        while True:
            try:
                item = receiving.recv()
            except (EOFError, OSError):
                raise UserError(
                    f"Reading {path} needs more memory than is free, or than the limit of {format_bytes(cap)} for a "
                    f"file of its size. {if_too_large}"
                ) from None
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        receiving.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
