"""Retrying after a transient storage or network error."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from polyenc_core.console import warn
from polyenc_core.errors import as_transient

T = TypeVar("T")
# About a minute in all. A longer outage is for the scheduler, which can give the nodes to another job meanwhile.
PAUSES: Sequence[float] = (0.1, 0.5, 2, 5, 15, 30)
_QUIET_BELOW_SECONDS = 2
# A main thread that retries is slow, but does not hang. Whatever watches for hangs reads this.
main_thread_retries = 0


def retrying(action: Callable[[], T], pauses: Sequence[float] | None = None) -> T:
    """Call `action` until it succeeds, or raises an error that is not transient. It must be safe to repeat.

    After the last pause the error is raised as a `TransientError`, which no enclosing call tries again.
    """
    global main_thread_retries
    remaining = list(PAUSES if pauses is None else pauses)
    while True:
        try:
            return action()
        except Exception as error:
            if (transient := as_transient(error)) is None:
                raise
            if transient.was_retried or not remaining:
                transient.was_retried = True
                raise transient from None
        main_thread_retries += threading.current_thread() is threading.main_thread()
        pause = remaining.pop(0)
        if pause >= _QUIET_BELOW_SECONDS:
            warn(f"{transient.problem}; trying again in {pause:g} s.")
        time.sleep(pause)
