"""Signals that ask a run to save and stop.

A handler only sets a flag, which the ranks agree on between steps: saving inside a handler would stall the others.
"""

import atexit
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_received = 0


def _note(number: int, _: object) -> None:
    global _received
    _received = number


def _handle_with(handler: Callable[..., object] | int) -> None:
    for number in SIGNALS:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def listen() -> None:
    """Call this before torch is imported, which takes seconds."""
    _handle_with(_note)
    atexit.register(ignore)  # Python's slow exit puts the default actions back, and they would change the exit code.


def interrupt_at_once() -> None:
    """For the time before anything is written, when there is nothing to save."""
    _handle_with(signal.default_int_handler)


def received() -> int:
    """The signal's number, or 0."""
    return _received


@cache
def signal_log() -> Callable[[], list[int]]:
    """For other threads: lists each SIGINT and SIGTERM from now on. No handler runs during a blocking collective."""
    reading, writing = os.pipe()
    for descriptor in (reading, writing):
        os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    numbers: list[int] = []

    def so_far() -> list[int]:
        with suppress(BlockingIOError):
            numbers.extend(number for number in os.read(reading, 4096) if number in (signal.SIGINT, signal.SIGTERM))
        return numbers

    return so_far


def ignore() -> None:
    """For loader processes, which must outlive a signal that is sent to the whole job."""
    _handle_with(signal.SIG_IGN)


@contextmanager
def held_back() -> Iterator[None]:
    """A process started in this block gets no signal until it calls `listen` or `ignore`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
