"""Goodput: the share of a run's allocated time that trained, from the time that each of its starts has logged."""

import math
import re
from collections import defaultdict
from pathlib import Path

from polyenc_core.storage import Json
from pretrain.engine.saving.checkpoints import names_in
from pretrain.engine.saving.run_folder import RunFolder, read_log

# Each line has the step that has begun, and the start's seconds so far in each phase.
TIME_LOG = "time.jsonl"


def start_folders(run: RunFolder) -> dict[int, Path]:
    names = (re.fullmatch(r"start-(\d+)", name) for name in names_in(run.traces))
    return {int(name[1]): run.traces / name[0] for name in names if name}


def goodput(run: RunFolder, kept_step: float = math.inf) -> Json | None:
    """Shares of all ranks' time. The steps after `kept_step` count as lost. None if no start has logged its time."""
    rank_seconds: dict[str, float] = defaultdict(float)
    starts = []
    for _, folder in sorted(start_folders(run).items(), reverse=True):
        if not (lines := list(read_log(folder / TIME_LOG))):
            continue
        first, seconds = lines[0], lines[-1]["seconds"]
        kept = next((line["seconds"]["training"] for line in reversed(lines) if line["step"] <= kept_step), 0)
        for phase, value in {**seconds, "training": kept, "lost_steps": seconds["training"] - kept}.items():
            rank_seconds[phase] += value * first["ranks"]
        kept_step = min(kept_step, first["step"])  # This start has repeated the steps after its first.
        starts.append((first["step"], sum(seconds.values())))
    if not starts:
        return None
    return {
        "since_step": starts[-1][0],
        "starts": len(starts),
        "hours": sum(seconds for _, seconds in starts) / 3600,
        "shares": {phase: value / sum(rank_seconds.values()) for phase, value in rank_seconds.items()},
    }
