"""When a run is copied, and how long anything waits for the store."""

import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from polyenc_core.console import format_duration, log, warn
from polyenc_core.errors import EXIT_FAILED, EXIT_USER_ERROR, UserError, first_line
from polyenc_core.lease import Lease
from pretrain.engine.cluster import stopping
from pretrain.engine.config import TrainingConfig
from pretrain.engine.mirror import upload
from pretrain.engine.mirror.store import check_url
from pretrain.engine.saving.run_folder import RunFolder

POLL_SECONDS, RETRY_SECONDS = 5.0, 120.0
CHECK_SECONDS = 20.0
# s3fs sends 500 MB at once, so a slow link shows its progress in such steps.
STALL_SECONDS = 300.0
# The job's GPUs are idle meanwhile.
FINAL_WAIT_SECONDS = 1200.0


class _Failure(NamedTuple):
    reason: str
    code: int = EXIT_FAILED


def mirror_url(config: TrainingConfig) -> str | None:
    return getattr(config, "mirror", None)


def _attempt(words: list[str], stall_seconds: float, gives_up: Callable[[], bool]) -> _Failure | None:
    """Run `upload.main` with these arguments."""
    try:
        with tempfile.TemporaryDirectory(prefix="polyenc-") as scratch, Path(scratch, "out").open("w+b") as out:
            command = [sys.executable, "-P", "-m", upload.__name__, str(os.getpid()), scratch, *words]
            with stopping.held_back():  # For good: this process decides when it ends.
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.DEVNULL)
            try:
                size, progress_at = 0, time.monotonic()
                while process.poll() is None:
                    if size != (size := os.fstat(out.fileno()).st_size):
                        progress_at = time.monotonic()
                    if gives_up():
                        return _Failure("A signal or the time limit ended the wait.")
                    if time.monotonic() - progress_at > stall_seconds:
                        return _Failure(f"The store has not answered for {format_duration(stall_seconds)}.")
                    time.sleep(0.1)
            finally:
                process.kill()
                process.wait()
            out.seek(0)
            reason = out.read().decode(errors="replace").strip() or f"Its process ended with code {process.returncode}"
            return _Failure(f"{reason.rstrip('.')}.", process.returncode) if process.returncode else None
    except OSError as error:
        return _Failure(f"{first_line(error)}.")


def check_mirror(config: TrainingConfig, run: RunFolder, warns: bool = True) -> None:
    """Refuse a URL that is not for this run. A store that cannot be asked is no reason to refuse."""
    if not (url := mirror_url(config)):
        return
    check_url(url, "--mirror")
    earlier = run.earlier() or {}
    if earlier and run.last_settings().get("mirror") == url:  # Nothing in the store may keep a run from resuming.
        return
    failure = _attempt([url, "check", earlier.get("id", "")], CHECK_SECONDS, lambda: bool(stopping.received()))
    if failure and failure.code == EXIT_USER_ERROR:
        raise UserError(failure.reason)
    if failure and warns:
        warn(f"--mirror cannot be checked from here. {failure.reason}")


class Mirror:
    """Copies while its block runs, and does not wait when that ends. Without a URL it does nothing."""

    def __init__(self, run: RunFolder, config: TrainingConfig, is_first_rank: bool = True) -> None:
        self._run, self._url = run, mirror_url(config) if is_first_rank else None
        self._has_milestones = bool(config.keep_every)
        self._thread = threading.Thread(target=self._keep_copying, daemon=True)
        self._is_ending, self._deadline = threading.Event(), math.inf

    def __enter__(self) -> Self:
        """After the loaders have forked, or one might inherit a pipe that `Popen` waits on."""
        if self._url:
            if not self._has_milestones:
                warn(f"Without --keep-every, {self._url} gets no checkpoint until the run is finished.")
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end(0)

    def _end(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._is_ending.set()
        if self._thread.is_alive():
            self._thread.join(seconds + 1)

    def _gives_up(self) -> bool:
        return bool(stopping.received()) or time.monotonic() >= self._deadline

    def _copy(self) -> _Failure | None:
        return _attempt([str(self._url), "copy", str(self._run.path)], STALL_SECONDS, self._gives_up)

    def _keep_copying(self) -> None:
        copied: set[int] | None = None
        last_code, pause = 0, 0.0
        while not self._is_ending.wait(pause) and not self._gives_up():
            try:
                steps: set[int] | None = {*upload.steps_to_copy(self._run.description())} & {
                    *self._run.checkpoints.steps()
                }
            except (OSError, UserError):  # The training loop reports on the run's storage.
                steps = copied
            pause = POLL_SECONDS
            if steps == copied:
                continue
            reason, code = self._copy() or ("", 0)
            # One warning for each kind of trouble, however long it lasts.
            if code != last_code and not (self._is_ending.is_set() or self._gives_up()):
                if code:
                    warn(f"The copy at {self._url} is behind. {reason} Training goes on, and it is tried again.")
                else:
                    log(f"The copy at {self._url} has caught up.")
            last_code = code
            if code in (0, upload.EXIT_LEFT_OUT):
                copied = steps
            else:
                pause = RETRY_SECONDS

    def finish(self, seconds: float | None = None) -> None:
        """Once the run is finished."""
        if not self._url:
            return
        log(f"Completing the copy at {self._url}.")
        self._end(seconds or FINAL_WAIT_SECONDS)
        if failure := self._copy():
            warn(
                f"The copy at {self._url} is incomplete. {failure.reason} Keep {self._run.path}, and run the same "
                "command again, without any --overwrite, to complete it. That needs no GPU."
            )
        else:
            log(f"The copy at {self._url} is complete.")


def complete_copy(run: RunFolder, config: TrainingConfig) -> None:
    """For a run that was finished already. Only the copy is asked for, so it may take any time."""
    if mirror_url(config):
        with Lease(run.path):
            if "id" not in run.description():  # It is from an earlier release.
                run.update(id=uuid.uuid4().hex)
            Mirror(run, config).finish(math.inf)
