"""What we most need to know from a GPU, offline and within eight minutes, in one file to attach to a bug report.

    python -m benchmarks.gpu_report

Each part writes as it goes. One that fails or overruns its time does not stop the others.
"""

import argparse
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contenders import one_device
from polyenc.doctor.trial_data import write_conversations
from polyenc_core.console import log
from polyenc_core.processes import polyenc_command

KERNELS_SHOWN = 30


def parts(folder, size, few_steps):
    """The most valuable first: each one's title, its weight in the time that is left, and its command.

    One of weight 0 takes as long as it needs, since those after it depend on it.
    """
    shards, traced = folder / "shards", folder / "traced"
    timed = ["--set", f"size={size}", *(["--set", "steps=4", "--set", "global_batch_tokens=2048"] * few_steps)]
    workers = ["-n", 4] if importlib.util.find_spec("xdist") else []
    race = [sys.executable, "-m", "benchmarks.training", "--part", "speed", "--data", shards, "--size", size]
    race += [
        "--rounds",
        2,
        "--against",
        "grouped",
        "--against",
        "compiled",
        *(["--steps", 1, "--pairs", 8] * few_steps),
    ]
    profile = ["pretrain", "dialogue", "--data", shards, "--size", size, "--steps", 5, "--profile-steps", 1]
    profile += ["--global-batch-tokens", 65_536 if size == "base" else 4096]
    return [
        ("The machine", 1, ["nvidia-smi"]),
        ("doctor --train", 8, polyenc_command(["doctor", folder, "--train", *timed])),
        (
            "The quick GPU tests",
            4,
            [sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu and not slow", "-v", "--tb=short", *workers],
        ),
        ("Made-up shards", 0, polyenc_command(["shard", folder / "text.jsonl", "--out", shards])),
        ("BERT against Trainer", 5, [*race, "--encoder", "bert"]),
        ("A profile of one step of the dialogue recipe", 3, polyenc_command([*profile, "--out", traced])),
        ("ModernBERT against Trainer", 5, [*race, "--encoder", "modernbert"]),
    ]


def run_part(command, seconds, report):
    """How it ended."""
    env = {**os.environ, **one_device(), "HF_HUB_OFFLINE": "1", "POLYENC_TEST_GPU": "real", "PYTHONUNBUFFERED": "1"}
    try:
        process = subprocess.Popen(command, env=env, stdout=report, stderr=report, start_new_session=True)
    except OSError as error:
        return f"could not start ({error.strerror})"
    try:
        return f"FAILED with exit code {process.returncode}" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "CUT OFF"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def trace_summary(trace):
    events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event.get("cat") == "kernel"]
    if not events:
        return "The trace holds no kernels."
    microseconds, calls = Counter(), Counter(event["name"] for event in events)
    for event in events:
        microseconds[event["name"]] += event["dur"]
    span = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    rows = (
        f"{total / span:6.1%} {calls[name]:5}  {name[:120]}" for name, total in microseconds.most_common(KERNELS_SHOWN)
    )
    heading = f"{len(events):,} kernels in {span / 1000:.1f} ms, running for {microseconds.total() / span:.0%} of it."
    return "\n".join([heading, *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.txt"), help="Added to. Default: gpu-report.txt.")
    parser.add_argument("--minutes", type=float, default=7.8, help="For all parts together. Default: 7.8.")
    parser.add_argument("--rehearsal", action="store_true", help="Tiny models and few steps, for a stand-in GPU.")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    with TemporaryDirectory() as name, args.out.open("a", buffering=1) as report:
        folder = Path(name)
        write_conversations(folder / "text.jsonl", 10_000)
        left = parts(folder, "tiny" if args.rehearsal else "base", args.rehearsal)
        print(f"polyenc's GPU report, {time.strftime('%Y-%m-%d %H:%M')}", file=report)
        while left:
            weights, (title, weight, words), started = sum(part[1] for part in left), left.pop(0), time.monotonic()
            command = list(map(str, words))
            print(f"\n== {title}\n$ {shlex.join(command)}", file=report)
            ending = run_part(command, (deadline - started) * (weight / weights or 1), report)
            for trace in folder.glob("*/traces/*.json"):
                print(trace_summary(trace), file=report)
                trace.unlink()
            print(outcome := f"== {title}: {ending}, after {time.monotonic() - started:.0f} s", file=report)
            log(outcome)
    log(f"The report is in {args.out}.")


if __name__ == "__main__":
    main()
