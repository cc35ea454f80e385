"""One writer for a folder. `flock` is unreliable on cluster file systems, so this uses exclusive creation."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil

from polyenc_core.console import log
from polyenc_core.errors import RunFailed, UserError, writing
from polyenc_core.retries import retrying

HEARTBEAT_SECONDS = 5.0
EXPIRY_SECONDS = 90.0
_PREFIX = ".lease-"
# Of this process's released leases, whose files a storage error may have left behind.
_released_tokens: set[str] = set()


def _process_space() -> str:
    """Equal for two processes only if each can look the other up by its id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return socket.gethostname()


def _age_at_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _generations(folder: Path) -> list[int]:
    suffixes = (path.name.removeprefix(_PREFIX) for path in folder.glob(f"{_PREFIX}*"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdigit())


def _read(path: Path) -> dict[str, Any]:
    """The holder's details and last heartbeat, or nothing if the file is gone."""
    try:
        with path.open("rb") as file:  # Opening makes NFS refresh the time stamp.
            heartbeat, content = os.fstat(file.fileno()).st_mtime, file.read()
    except FileNotFoundError:
        return {}
    with suppress(ValueError, TypeError):
        return {**json.loads(content), "heartbeat": heartbeat}
    return {"heartbeat": heartbeat}


def _identity(folder: Path) -> list[object]:
    return [str(folder.resolve()), folder.stat().st_ino]


def _was_copied(holder: dict[str, Any], folder: Path) -> bool:
    """A folder keeps its inode when it is moved or mounted elsewhere, and its path where inodes differ by host."""
    return "folder" in holder and all(
        then != now for then, now in zip(holder["folder"], _identity(folder), strict=True)
    )


def _known_alive(holder: dict[str, Any], folder: Path) -> bool | None:
    """Whether the holder lives and writes this folder, where that can be known without waiting."""
    if not holder or holder.get("token") in _released_tokens or _was_copied(holder, folder):
        return False
    if holder.get("space") == _process_space():
        try:
            process = psutil.Process(holder["pid"])
            return process.status() != psutil.STATUS_ZOMBIE and abs(_age_at_boot(process) - holder["started"]) < 2
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None
    # Slurm starts a job again only after its earlier processes have ended.
    job, restarts = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if job and holder.get("job") == job and holder["restarts"] < restarts:
        return False
    return None


def _describe(holder: dict[str, Any]) -> str:
    job = f", Slurm job {holder['job']}" if holder.get("job") else ""
    return f"process {holder.get('pid', '?')} on {holder.get('host', '?')}{job}"


def live_holder(folder: Path) -> str | None:
    """Who seems to be writing the folder now. For reports: it trusts that clocks agree."""
    generations = _generations(folder)
    holder = _read(folder / f"{_PREFIX}{generations[-1]}") if generations else {}
    alive = _known_alive(holder, folder)
    if alive is None:
        alive = time.time() - holder["heartbeat"] < EXPIRY_SECONDS
    return _describe(holder) if alive else None


class Lease:
    """The right to write a folder, renewed by a heartbeat.

    A successor creates the next numbered file instead of replacing the old one, so of two successors only one wins.
    """

    def __init__(self, folder: Path, guards: Path | None = None) -> None:
        self._folder, self._guards = folder, guards or folder
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._checked_at = time.monotonic()

    def __enter__(self) -> Self:
        with writing(self._folder):
            while not retrying(self._try_to_take):
                pass
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        _released_tokens.add(self._token)
        with suppress(OSError):  # A lease that is left behind expires.
            if _read(self._path).get("token") == self._token:
                self._path.unlink()

    def is_held(self) -> bool:
        return retrying(partial(_read, self._path)).get("token") == self._token

    def seems_lost(self) -> bool:
        """Cheap enough for every step: it reads the file once a heartbeat, and never waits for the storage."""
        if time.monotonic() - self._checked_at < HEARTBEAT_SECONDS:
            return False
        self._checked_at = time.monotonic()
        with suppress(OSError):
            return _read(self._path).get("token") != self._token
        return False

    def confirm(self) -> None:
        """Call before a write that matters: a process that was frozen for long may have been replaced."""
        if not self.is_held():
            raise RunFailed(f"Another job has taken over {self._guards}, so this one stops without writing.")

    def _try_to_take(self) -> bool:
        earlier = _generations(self._folder)
        if earlier:
            self._wait_until_dead(self._folder / f"{_PREFIX}{earlier[-1]}")
        self._path = self._folder / f"{_PREFIX}{earlier[-1] + 1 if earlier else 0}"
        holder = {
            "token": self._token,
            "folder": _identity(self._folder),
            "host": socket.gethostname(),
            "space": _process_space(),
            "pid": os.getpid(),
            "started": _age_at_boot(psutil.Process()),
            "job": os.environ.get("SLURM_JOB_ID"),
            "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
        }
        try:
            with self._path.open("x") as file:
                json.dump(holder, file)
        except FileExistsError:
            return False
        if set(_generations(self._folder)) - set(earlier) != {int(self._path.name.removeprefix(_PREFIX))}:
            self._path.unlink(missing_ok=True)  # Someone else came in while this process waited.
            return False
        for generation in earlier:
            retrying(partial((self._folder / f"{_PREFIX}{generation}").unlink, missing_ok=True))
        return True

    def _wait_until_dead(self, path: Path) -> None:
        """Return once the holder is dead. Only a change of heartbeat counts as life, so clocks may differ."""
        first = holder = _read(path)
        started, announced = time.monotonic(), False
        # An empty file is from a process killed while creating it, or from one that is about to fill it.
        while (waited := time.monotonic() - started) < (EXPIRY_SECONDS if "pid" in holder else HEARTBEAT_SECONDS):
            alive = _known_alive(holder, self._folder)
            if alive is False or holder.get("token") == self._token:  # Ours is from an attempt that failed midway.
                return
            if alive or holder["heartbeat"] != first["heartbeat"]:
                raise UserError(
                    f"{self._guards} is being written by {_describe(holder)}. "
                    "Wait for it, stop it, or choose another --out."
                )
            if waited > 1 and not announced:
                announced = True
                log(f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether {_describe(holder)} is still alive.")
            time.sleep(HEARTBEAT_SECONDS / 10)
            holder = _read(path)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._path)
