"""What the simulated GPU was asked to do since the last `reset()`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch


class Collective(NamedTuple):
    backend: str  # "gloo" or "nccl"
    name: str
    # Called without async_op. With gloo the host waits; with NCCL only the stream does.
    blocking: bool


# By name.
operators = Counter()
# Times that the host waits for the GPU, by cause and line: "tolist ranking/ranker.py:92".
syncs = Counter()
# By `Collective`.
collectives = Counter()

_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).with_name("device.py")))


def reset():
    for counter in (operators, syncs, collectives):
        counter.clear()


def count_sync(cause):
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    syncs[f"{cause} {'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"] += 1


def print_totals():
    if operators:
        calls = {"flash_attention": operators["_flash_attention_forward"]}
        print(f"simulated GPU: {json.dumps(calls)}", file=sys.stderr)
