"""What each rank has, whether the ranks can work together, and what to do where they cannot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from polyenc_core.console import format_bytes, say, show_table, warn
from polyenc_core.errors import UserError
from pretrain.config import PretrainConfig
from pretrain.engine.cluster import stopping
from pretrain.engine.cluster.launcher import launch
from pretrain.engine.cluster.placement import ALONE, count_gpus, find_placement, use_local_caches
from pretrain.engine.recipes import Values
from pretrain.engine.zero.config import zero_config

if TYPE_CHECKING:
    from polyenc.doctor.probes import AllReduce, RankFacts
    from pretrain.engine.cluster.ranks import Ranks

MEETING_MINUTES = 5
# Bytes a second. Below this, exchanging BERT-base's gradients takes about as long as computing them.
SLOW_NETWORK = 2e9
# What --set may change: in every run of --train, and only in the run that is timed.
LAYOUT_KEYS = ("precision", "zero_stage", "ds_config", "compile", "activation_checkpointing", "loader_workers")
TIMED_KEYS = ("size", "global_batch_tokens", "micro_batch_tokens", "steps")


def _by_value(values: Sequence[object]) -> dict[object, str]:
    """Each distinct value, and the ranks that have it."""
    ranks = {value: [str(rank) for rank, other in enumerate(values) if other == value] for value in values}
    return {value: f"rank{'s' * (len(found) > 1)} {', '.join(found)}" for value, found in ranks.items()}


def faults(facts: Sequence[RankFacts], folder_faults: Sequence[str | None], sums: AllReduce) -> Iterator[str]:
    """What would stop a run, each with its cure."""
    for column in ([rank.fault for rank in facts], folder_faults):
        yield from (f"On {ranks}: {fault}" for fault, ranks in _by_value(column).items() if fault)
    if len({rank.versions for rank in facts}) > 1:
        yield "The ranks have different versions. Install polyenc on a file system that all nodes share."
    if any(gpu and count > 1 for gpu, count in Counter(rank.gpu_id for rank in facts).items()):
        yield "Two ranks share a GPU. Start one task for each GPU, as `polyenc submit --gpus-per-node N` does."
    if sums.fault:
        yield sums.fault


def cautions(facts: Sequence[RankFacts], sums: AllReduce) -> Iterator[str]:
    """What would slow a run."""
    on_gpus = [rank for rank in facts if rank.gpu_id]
    if len({rank.device for rank in on_gpus}) > 1:
        yield "The GPUs differ, and the slowest sets the pace. Ask for one kind, with --constraint."
    if any(rank.cores < 2 for rank in on_gpus):
        yield "A rank and its loader share one CPU, so the GPU will wait for data. Raise --cpus-per-task."
    if on_gpus and len({rank.host for rank in facts}) > 1 and not sums.fault and sums.speed < SLOW_NETWORK:
        yield (
            f"{format_bytes(sums.speed)}/s is slow for training across nodes. NCCL may be using the wrong network: "
            "see which with --env NCCL_DEBUG=INFO, and choose with NCCL_SOCKET_IFNAME or NCCL_IB_HCA."
        )


def _report(facts: Sequence[RankFacts], folder: Path, folder_faults: Sequence[str | None], sums: AllReduce) -> None:
    show_table(
        (
            (number, rank.host, rank.device, rank.precision, rank.cores, rank.versions)
            for number, rank in enumerate(facts)
        ),
        ("rank", "host", "device", "precision", "CPUs", "versions"),
    )
    state = "not usable" if any(folder_faults) else "shared by all ranks" if len(facts) > 1 else "writable"
    timing = f"{format_bytes(sums.size)} in {sums.seconds * 1000:,.1f} ms over {sums.backend}"
    timing += f", {format_bytes(sums.speed)}/s" if len(facts) > 1 else ", with one rank"
    say()
    show_table([("folder", f"{folder.absolute()}: {state}"), ("all-reduce", "failed" if sums.fault else timing)])
    for caution in cautions(facts, sums):
        warn(caution)


def trial_settings(values: Values) -> Values:
    """The keys of --set, checked before the ranks start."""
    if others := [key for key in values if key not in (*LAYOUT_KEYS, *TIMED_KEYS)]:
        raise UserError(f"doctor cannot set {others[0]}. Choose from: {', '.join([*LAYOUT_KEYS, *TIMED_KEYS])}.")
    config = PretrainConfig.build({**values, "data": ["made up"]})
    zero_config(config)
    return {key: value for key in config.model_fields_set - {"data"} if (value := getattr(config, key)) is not None}


def _stop_on_faults(found: list[str], ranks: Ranks) -> None:
    ranks.gather(None)
    if found:
        raise UserError("\n".join(found) if ranks.is_first else "")


def _try_training(folder: Path, ranks: Ranks, settings: Values) -> None:
    from polyenc.doctor.trial import try_training

    stopping.listen()  # A run then stops at its next step, and its files are removed.
    layout, timed = ({key: settings[key] for key in keys if key in settings} for keys in (LAYOUT_KEYS, TIMED_KEYS))
    findings = try_training(folder, ranks, layout, timed)
    if ranks.is_first:
        findings.show()
    _stop_on_faults(list(findings.faults()), ranks)


def examine(folder: Path, argv: Sequence[str], trial: Values | None = None) -> int:
    """`trial` holds the settings of --train, and is None without it."""
    placement = find_placement()
    use_local_caches()
    if placement is ALONE and (gpus := count_gpus()) > 1:
        return launch(argv, gpus)
    stopping.interrupt_at_once()

    from polyenc.doctor import probes
    from pretrain.engine.cluster.ranks import Ranks

    with Ranks.join(placement, MEETING_MINUTES) as ranks:
        facts = ranks.gather(probes.rank_facts(ranks.device))
        folder_faults, sums = probes.shared_folder(folder, ranks), probes.all_reduce(ranks)
        if ranks.is_first:
            _report(facts, folder, folder_faults, sums)
        _stop_on_faults(list(faults(facts, folder_faults, sums)), ranks)
        if trial is not None:
            _try_training(folder, ranks, trial)
        if ranks.is_first:
            say("\nNothing stands in the way of a run.")
        ranks.leave()
    return 0
