"""What `polyenc doctor --train` found, and what to do about it."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from polyenc_core.console import format_bytes, say, show_table, warn
from pretrain.engine.config import Precision
from pretrain.engine.saving.run_folder import RunFolder, read_log

# The relative error that rounding may cause. It is large for a new ranking head, whose gradients nearly cancel.
# On a GPU, fp32 products are TF32, which has fp16's digits.
_TOLERANCES = {"fp32": 0.05, "fp16": 0.05, "bf16": 0.25}
# A loss is a mean over many predictions, so its rounding errors mostly cancel.
_LOSS_TOLERANCE = 0.01
_LOW_MFU, _LONG_DATA_WAIT, _SLOW_RANK_LAG = 0.2, 0.05, 1.25


@dataclass(frozen=True)
class Comparison:
    command: str
    quantity: str
    # The norm of the difference from the CPU's fp32 result, over that result's norm.
    error: float
    precision: Precision

    @property
    def tolerance(self) -> float:
        return _LOSS_TOLERANCE if self.quantity == "losses" else _TOLERANCES[self.precision]

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance  # False for NaN.


@dataclass(frozen=True)
class Speed:
    size: str
    tokens_per_rank: int
    # The medians of metrics.jsonl after warm-up.
    metrics: dict[str, float]
    # None for a path that is on, or else the reason that it is off.
    fast_paths: dict[str, str | None]
    # The most resident memory that any rank has had, without its loader.
    host_bytes: int

    @classmethod
    def of(cls, run: RunFolder, ranks: int, host_bytes: int) -> Self:
        description, lines = run.description(), list(read_log(run.metrics))
        names = ("tokens_per_second", "mfu", "data_wait_share", "slowest_rank_lag", "memory_gb")
        metrics = {name: statistics.median(line[name] for line in lines[len(lines) // 2 :]) for name in names}
        metrics["slowest_rank"] = statistics.mode(line["slowest_rank"] for line in lines[len(lines) // 2 :])
        settings = description["settings"]
        return cls(
            settings["size"], settings["global_batch_tokens"] // ranks, metrics, description["fast_paths"], host_bytes
        )


@dataclass(frozen=True)
class Findings:
    comparisons: list[Comparison]
    speed: Speed
    layout: str
    on_gpu: bool

    def faults(self) -> Iterator[str]:
        if wrong := [f"{one.command}'s {one.quantity}" for one in self.comparisons if not one.agrees]:
            yield (
                f"These differ from the CPU's by more than rounding explains: {', '.join(wrong)}. Do not train here "
                "yet. Run the doctor again with --set compile=false, and then with --set precision=fp32, and train "
                "with the setting that passes. If neither does, try other nodes or another build of torch."
            )

    def advice(self) -> Iterator[str]:
        metrics = self.speed.metrics
        if metrics["data_wait_share"] > _LONG_DATA_WAIT:
            yield "A rank waits for its data. Train with --loader-workers 2, and under Slurm raise --cpus-per-task."
        if not self.on_gpu:
            return
        if metrics["slowest_rank_lag"] > _SLOW_RANK_LAG:
            yield (
                f"Rank {metrics['slowest_rank']} takes {metrics['slowest_rank_lag']:.1f} times as long as the average "
                "rank. Look for another program on its GPU, or leave its node out with --sbatch exclude=NODE."
            )
        if metrics["mfu"] < _LOW_MFU and self.speed.size in ("base", "large"):
            yield (
                f"An MFU of {metrics['mfu']:.0%} is low. Fix any fast path that is off, and look for other programs in "
                "nvidia-smi. If one GPU alone does better, the network is the limit: raise --global-batch-tokens."
            )

    def show(self) -> None:
        say()
        show_table(
            (
                (one.command, one.quantity, f"{one.error:.2%}", f"{one.tolerance:.0%}", "ok" if one.agrees else "WRONG")
                for one in self.comparisons
            ),
            ("command", "result", "off the CPU's by", "allowed", ""),
        )
        speed, metrics = self.speed, self.speed.metrics
        say()
        show_table(
            [
                ("timed", f"BERT-{speed.size}, {self.layout}, {speed.tokens_per_rank:,} tokens a step for each rank"),
                *((name, f"off: {reason}" if reason else "on") for name, reason in speed.fast_paths.items()),
                ("speed", f"{metrics['tokens_per_second']:,.0f} tokens/s, MFU {metrics['mfu']:.0%}"),
                ("waiting for data", f"{metrics['data_wait_share']:.0%} of the time"),
                *([("GPU memory", f"{metrics['memory_gb']:.1f} GB for each rank")] if self.on_gpu else []),
                ("host memory", f"{format_bytes(speed.host_bytes)} for each rank"),
            ]
        )
        for advice in self.advice():
            warn(advice)
