"""How long a run will take, from the speed that `polyenc doctor --train` measured."""

import json
from contextlib import suppress
from datetime import date
from pathlib import Path

import torch

from polyenc_core.console import format_duration, warn
from polyenc_core.errors import system_reason
from polyenc_core.fingerprints import cache_folder
from pretrain.timing import peak_flops

# FLOP/s of a GPU that nobody has timed: 40% of an A100's peak.
_ASSUMED_GPU_FLOPS = 125e12


def _speed_file(on_gpu: bool) -> Path:
    """A login node has no GPU to recognise, so the newest measurement stands for all."""
    return cache_folder() / f"speed-{'gpu' if on_gpu else 'cpu'}.json"


def remember_speed(device: torch.device, ranks: int, flops_per_rank: float) -> None:
    on_gpu = device.type == "cuda"
    where = f"{ranks} x {torch.cuda.get_device_name(device) if on_gpu else 'CPU'} on {date.today()}"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        _speed_file(on_gpu).write_text(json.dumps({"flops_per_rank": flops_per_rank, "measured": where}))
    except OSError as error:
        warn(f"Plans cannot use this speed, since {cache_folder()} cannot be written: {system_reason(error)}.")


def expected_time(flops: float, ranks: int, on_gpu: bool, max_hours: float | None) -> str:
    rate = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(_speed_file(on_gpu).read_bytes())
        rate, basis = float(stored["flops_per_rank"]), f"at the speed that doctor measured on {stored['measured']}"
    if not rate:
        rate = _ASSUMED_GPU_FLOPS if on_gpu else peak_flops(torch.device("cpu"), torch.float32) / 2 / ranks
        basis = f"assuming {'40% of an A100' if on_gpu else 'half of this CPU'}; `polyenc doctor --train` measures it"
    seconds = flops / rate / ranks
    cut = ", but --max-hours ends it first" if max_hours and seconds > 3600 * max_hours else ""
    return f"roughly {format_duration(seconds)}{cut}, {basis}"
