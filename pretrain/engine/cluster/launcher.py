"""`--nproc`: starting this command as several ranks on this machine.

torchrun would drop SIGUSR1 and kill its ranks 30 s after SIGTERM, in the middle of a save.
"""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial

from polyenc_core.errors import EXIT_FAILED, EXIT_UNFINISHED, EXIT_USER_ERROR, STARTS_OVER, RunFailed
from polyenc_core.processes import die_with_parent, polyenc_command, usable_cores
from pretrain.engine.cluster import stopping
from pretrain.engine.cluster.placement import RENDEZVOUS_FILE

# After one rank fails, the others get this long to end by themselves and say why.
GRACE_SECONDS = 5


def launch(argv: Sequence[str], count: int, advice: str = STARTS_OVER) -> int:
    ranks: list[subprocess.Popen[bytes]] = []
    die_with_us = partial(die_with_parent, os.getpid())

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="polyenc-") as folder:
        env = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // count)),
            **os.environ,
            "WORLD_SIZE": str(count),
            RENDEZVOUS_FILE: f"{folder}/rendezvous",
        }
        try:
            with stopping.held_back():
                for rank in map(str, range(count)):
                    env |= {"RANK": rank, "LOCAL_RANK": rank}
                    ranks.append(subprocess.Popen(polyenc_command(argv), env=env, preexec_fn=die_with_us))
                for number in stopping.SIGNALS:
                    signal.signal(number, pass_on)
            if stopping.received():
                pass_on(stopping.received(), None)
            return _wait(ranks, advice)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def _wait(ranks: list[subprocess.Popen[bytes]], advice: str) -> int:
    deadline = None
    while True:
        codes = [rank.poll() for rank in ranks]
        failed = {rank: code for rank, code in enumerate(codes) if code not in (None, 0, EXIT_UNFINISHED)}
        if killed := {rank: code for rank, code in failed.items() if code and code < 0}:
            rank, code = killed.popitem()
            raise RunFailed(
                f"Rank {rank} was killed by {signal.Signals(-code).name}; with SIGKILL, memory may have run out. "
                f"{advice}"
            )
        if failed and deadline is None:
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in codes or (deadline and time.monotonic() > deadline):
            if failed:
                return EXIT_USER_ERROR if EXIT_USER_ERROR in failed.values() else EXIT_FAILED
            return EXIT_UNFINISHED if EXIT_UNFINISHED in codes else 0
        time.sleep(0.05)
