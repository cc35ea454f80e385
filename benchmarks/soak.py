"""One pre-training under random kills, signals and faults of storage, against an unbroken one.

    python -m benchmarks.soak --data SHARDS

It exits 1 unless both end bit-identical, with flat memory, open files and disk. The unbroken run comes second, and
takes up to as long again.
"""

import argparse
import errno
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from polyenc_core.console import format_bytes, log, show_table
from polyenc_core.processes import polyenc_command
from pretrain.config import SIZES
from pretrain.engine.saving.run_folder import RunFolder, read_log

KEPT = 2
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# Every third interruption is an outage of the storage: in turn a short one and a lasting one.
OUTAGE_EVERY = 3
ALLOWED_GROWTH = 1.1
EXIT_SECONDS = 300
# Every process of the job runs this as it starts. While the flag exists, each use of the run's folder fails.
SITECUSTOMIZE = """import os
from benchmarks.storage_faults import inject

flag, number = {flag!r}, {number}
inject({run!r}, lambda call, path: os.access(flag, os.F_OK) and number)
"""


def outage_flag(out):
    return out.with_suffix(".outage")


@contextmanager
def training(args, out, steps, fault=errno.ESTALE):
    words = f"--size {args.size} --steps {steps} --nproc {args.nproc} --zero-stage {args.zero_stage} --log-steps 1"
    words += f" --global-batch-tokens 2048 --save-steps 5 --keep-checkpoints {KEPT} --set micro_batch_tokens=700"
    # The default learning rate and its schedule follow the length, with which the two runs start differently.
    words += " --set valid_steps=50 --set valid_tokens=4000 --set warmup_steps=100"
    words += " --lr 2e-3 --set schedule=inverse_sqrt --dropout 0.1"
    command = polyenc_command(["pretrain", "--data", args.data, "--out", str(out), *words.split()])
    hooks = out.with_name("hooks")
    hooks.mkdir(exist_ok=True)
    code = SITECUSTOMIZE.format(flag=str(outage_flag(out)), number=fault, run=str(out))
    (hooks / "sitecustomize.py").write_text(code)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (hooks, Path(__file__).resolve().parents[1])))}
    with out.with_suffix(".log").open("ab") as file:
        process = subprocess.Popen(command, stderr=file, env=env, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def interrupt(process, run, seconds, rng):
    """Returns what was sent, and whether the job ended as it should."""
    with suppress(subprocess.TimeoutExpired):
        return "nothing", process.wait(seconds) is None
    number, target = rng.choice(SIGNALS), rng.choice(["the launcher", "a rank", "all"])
    deadline = time.monotonic() + (5 if rng.random() < 0.3 else 0)
    while not (in_save := any(run.checkpoints.folder.glob(".*.partial"))) and time.monotonic() < deadline:
        time.sleep(0.002)
    members = family(process)
    targets = {"the launcher": members[:1], "a rank": [rng.choice(members[0].children() or members)], "all": members}
    for member in targets[target]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    code = process.wait(EXIT_SECONDS)
    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(is_running, members)) and time.monotonic() < deadline:
        time.sleep(0.05)
    # A signal may come before Python has started far enough to handle it.
    codes = (-number, 1) if number == signal.SIGKILL else (75, -number) if seconds < 3 else (75,)
    return f"{number.name}{' in a save' * in_save}", code in codes and not any(map(is_running, members))


def wait_for_a_save(process, run):
    """Whether the job lived to save another checkpoint."""
    before, deadline = max(run.checkpoints.steps(), default=0), time.monotonic() + EXIT_SECONDS
    while max(run.checkpoints.steps(), default=0) <= before:
        if process.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def cut_off_storage(process, run, seconds, rng, lasts):
    """As `interrupt`. The job must outlive a short outage, and is then killed. After a lasting one it must exit 1."""
    with suppress(subprocess.TimeoutExpired):
        return "nothing", process.wait(seconds) is None
    if not wait_for_a_save(process, run):
        return "nothing", False
    time.sleep(rng.uniform(0, 1))
    outage_flag(run.path).touch()
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS if lasts else rng.uniform(2, 6))
    outage_flag(run.path).unlink()
    if lasts:
        return "lasting outage", process.poll() == 1
    # The second save has brought the logs up to date, even if the first was under way in the outage.
    return "short outage", wait_for_a_save(process, run) and wait_for_a_save(process, run)


def is_running(member):
    with suppress(psutil.NoSuchProcess):
        return member.status() != psutil.STATUS_ZOMBIE
    return False


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def watch(process, run, last_step):
    """The job's memory and open files, each second while it trains."""
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            members = family(process)
            sample = sum(member.memory_info().rss for member in members), sum(member.num_fds() for member in members)
            if 0 < max(run.checkpoints.steps(), default=0) < last_step:
                samples.append(sample)
        time.sleep(1)
    return samples


def outcome(run):
    """The checksums of the weights and the optimizer's state, and the curves."""
    files = run.checkpoints.content(run.checkpoints.steps()[0])["files"]
    curves = [[line[key] for key in ("step", "loss", "grad_norm", "lr", "tokens")] for line in read_log(run.metrics)]
    return {name: entry for name, entry in files.items() if name.startswith("state-")}, curves


def soak(args, folder):
    rng, broken, unbroken = random.Random(args.seed), RunFolder(folder / "broken"), RunFolder(folder / "unbroken")
    lives = [rng.uniform(0.02, 1) for _ in range(args.interruptions)]
    sent, clean, disk = Counter(), 0, []
    for number, life in enumerate(lives, 1):
        seconds = life / sum(lives) * args.minutes * 60
        with training(args, broken.path, 10**9, rng.choice([errno.ESTALE, errno.EIO])) as process:
            if number % OUTAGE_EVERY:
                what, ended_well = interrupt(process, broken, seconds, rng)
            else:
                what, ended_well = cut_off_storage(process, broken, seconds, rng, number % (2 * OUTAGE_EVERY) == 0)
        sent[what] += 1
        clean += ended_well
        disk.append(size_of(broken.checkpoints.folder))
        log(f"{number}: {what}, exit {process.returncode}, checkpoints {sorted(broken.checkpoints.steps())}")
    steps = max(broken.checkpoints.steps(), default=0) + 20
    for run in (broken, unbroken):
        log(f"Training {run.path.name} to step {steps:,}.")
        with training(args, run.path, steps) as process:
            samples = watch(process, run, steps)
        if process.returncode:
            sys.exit(run.path.with_suffix(".log").read_text()[-5000:])
    quarter = max(1, len(samples) // 4)
    early, late = (
        [sorted(column)[len(column) // 2] for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter] or samples, samples[-quarter:])
    )
    checkpoint, text = size_of(broken.checkpoints.path(steps)), broken.path.with_suffix(".log").read_text()
    leftovers = [str(path) for path in broken.path.rglob(".*")]
    return [
        ("interruptions", ", ".join(f"{count} {what}" for what, count in sorted(sent.items())), True),
        ("ended as they should", f"{clean} of {len(lives)}", clean == len(lives)),
        ("bit-identical", f"weights, moments and curves of {steps:,} steps", outcome(broken) == outcome(unbroken)),
        ("damaged checkpoints", text.count("is damaged"), "is damaged" not in text),
        (
            "memory, 2nd and 4th quarter",
            f"{format_bytes(early[0])}, {format_bytes(late[0])}",
            late[0] < early[0] * ALLOWED_GROWTH,
        ),
        ("open files, likewise", f"{early[1]}, {late[1]}", late[1] < early[1] * ALLOWED_GROWTH),
        ("most disk, in checkpoints", f"{max(disk) / checkpoint:.1f}", max(disk) < (KEPT + 1.1) * checkpoint),
        ("leftover files", ", ".join(leftovers) or "none", not leftovers),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, metavar="SHARDS")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--interruptions", type=int, default=50)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--zero-stage", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="A new folder in which the runs and their logs stay.")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True)
    with TemporaryDirectory() as folder:
        rows = soak(args, (args.keep or Path(folder)).resolve())
    show_table((name, value, "ok" if good else "FAILED") for name, value, good in rows)
    sys.exit(not all(good for _, _, good in rows))


if __name__ == "__main__":
    main()
