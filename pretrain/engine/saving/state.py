"""Saving and restoring a run's state: fp32 tensors by parameter name, each rank writing a shard of them.

DeepSpeed's checkpoints are pickles for one layout, and its universal ones fail between stages and with frozen
weights.
"""

import dataclasses
import itertools
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from polyenc_core.console import format_bytes, log, warn
from polyenc_core.errors import UserError, WriteError, as_transient, first_line, writing
from polyenc_core.fingerprints import sha256_of
from polyenc_core.lease import Lease
from polyenc_core.retries import retrying
from polyenc_core.storage import flush_to_disk, remove
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig
from pretrain.engine.progress.divergence import Diverged
from pretrain.engine.progress.training_state import TrainingState
from pretrain.engine.saving.checkpoints import Checkpoints
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.saving.tensors import WEIGHT, StoredTensors, shard_path
from pretrain.engine.zero import internals
from pretrain.engine.zero.engine import Engine


def _local_shard(engine: Engine) -> dict[str, Tensor]:
    """Each tensor goes to the rank that has least so far."""
    shard, loads = {}, [0] * engine.ranks.size
    weights = ((f"{WEIGHT}/{name}", value) for name, value in engine.weights())
    for key, value in itertools.chain(weights, engine.optimizer_state()):
        owner = loads.index(min(loads))
        loads[owner] += value.numel()
        if owner == engine.ranks.rank:
            shard[key] = value.to("cpu", copy=True).contiguous()
    return shard


def _write_shard(shard: dict[str, Tensor], path: Path, checkpoint: Path) -> tuple[int, str]:
    """Returns the file's size and checksum."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(shard, path)
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves its files private.
        flush_to_disk(path)  # By its writer, since a network file system keeps the data on that host until then.
        return path.stat().st_size, sha256_of(path)
    except (OSError, SafetensorError) as error:
        if as_transient(error):
            raise
        free = format_bytes(shutil.disk_usage(checkpoint.parent).free)
        raise WriteError(
            f"Cannot write the checkpoint {checkpoint} ({first_line(error)}); the disk has {free} free. "
            "Earlier checkpoints are whole. Free some space or lower --keep-checkpoints, and run the command again."
        ) from None


def _check_all_visible(folder: Path, ranks: int) -> None:
    if missing := [rank for rank in range(ranks) if not shard_path(folder, rank).exists()]:
        raise UserError(
            f"Rank 0 cannot see what rank {missing[0]} wrote in {folder}. "
            "Put --out on a file system that all nodes share."
        )


def save(engine: Engine, progress: TrainingState, run: RunFolder, lease: Lease | None, config: TrainingConfig) -> None:
    """`lease` is held by the first rank."""
    ranks, checkpoints = engine.ranks, run.checkpoints
    folder = checkpoints.unfinished_path(progress.step)
    shard = _local_shard(engine)
    local_not_finite = next((key for key, value in shard.items() if not torch.isfinite(value).all()), None)
    if not_finite := next(filter(None, ranks.gather(local_not_finite)), None):
        raise Diverged(f"{not_finite} is not finite by step {progress.step:,}")

    def begin() -> None:
        assert lease is not None
        lease.confirm()
        with writing(folder):
            remove(folder)
            folder.mkdir(parents=True)

    ranks.on_first(partial(retrying, begin))
    try:
        local_path = shard_path(folder, ranks.rank)
        written = ranks.on_each(
            lambda: retrying(partial(_write_shard, shard, local_path, checkpoints.path(progress.step)))
        )
    except UserError:
        if ranks.is_first:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    content = {
        "progress": dataclasses.asdict(progress),
        "layout": {"ranks": engine.ranks.size, "name": str(engine.zero)},
        "updates": engine.updates,
        "loss_scaler": internals.scaler_state(engine.deepspeed),
        "files": {shard_path(folder, rank).name: entry for rank, entry in enumerate(written)},
    }

    def commit() -> None:
        assert lease is not None
        lease.confirm()
        retrying(partial(_check_all_visible, folder, ranks.size))
        with writing(folder):
            retrying(partial(checkpoints.commit, progress.step, content))
        run.note_saved(progress.step, config)

    ranks.on_first(commit)


def newest_whole(run: RunFolder, ranks: Ranks) -> tuple[int | None, dict[int, str]]:
    """The step to resume from, or None for a run that has never saved; and what is wrong with each newer one."""
    checkpoints = run.checkpoints
    damaged: dict[int, str] = {}
    for step in ranks.on_first(checkpoints.steps):
        damage = next(filter(None, ranks.on_each(partial(checkpoints.damage, step, ranks.rank, ranks.size))), None)
        if not damage:
            return step, damaged
        damaged[step] = damage
    if damaged or ranks.on_first(lambda: run.description()["saved_step"]):
        causes = "; ".join(f"step {step}: {damage}" for step, damage in damaged.items()) or "they are gone"
        ranks.on_first(partial(_refuse_restart, run, causes))
    return None, {}


def _refuse_restart(run: RunFolder, causes: str) -> None:
    raise run.no_checkpoint(causes)


def fall_back(run: RunFolder, step: int, damaged: dict[int, str]) -> None:
    for newer, damage in damaged.items():
        with writing(run.checkpoints.folder):
            new_path = retrying(partial(run.checkpoints.rename_damaged, newer))
        warn(
            f"The checkpoint of step {newer} is damaged ({damage}), and was moved to {new_path}. "
            f"Falling back to step {step}."
        )
    if (saved := run.description()["saved_step"] or 0) > max([step, *damaged]):
        warn(f"The checkpoint of step {saved} is gone. Falling back to step {step}.")


def restore(engine: Engine, checkpoints: Checkpoints, step: int) -> TrainingState:
    """The engine was made from this checkpoint's weights; this gives it the rest."""
    content, folder = checkpoints.content(step), checkpoints.path(step)
    engine.load_optimizer_state(content["updates"], partial(StoredTensors, folder))
    internals.set_scaler_state(engine.deepspeed, content["loss_scaler"])
    if engine.ranks.is_first:
        ranks, name = content["layout"]["ranks"], content["layout"]["name"]
        is_same = (ranks, name) == (engine.ranks.size, str(engine.zero))
        moved = "" if is_same else f", which {ranks} rank(s) saved under {name}"
        log(f"Continuing from step {step}{moved}.")
    return TrainingState.from_json(content["progress"])
