"""What `--dry-run` says about a run to come, and `inspect` about one that exists."""

import collections
import shutil

from pretrain.engine.job import Job
from pretrain.engine.saving.run_folder import RunFolder, read_log
from shards.common.console import format_bytes, show_table, warn
from shards.common.lease import live_holder
from shards.common.storage import Json

# Below this many tokens a step, launching kernels and exchanging gradients take longer than BERT-base computes.
BUSY_GPU_TOKENS = 4096


def resume_step(run: RunFolder, thorough: bool = False) -> int | None:
    return next((step for step in run.checkpoints.steps() if not run.checkpoints.damage(step, thorough=thorough)), None)


def show_plan(job: Job, run: RunFolder, ranks: int, on_gpu: bool | None = None) -> None:
    """`on_gpu` describes another machine; without it the plan is for this one."""
    import torch

    from pretrain.engine.memory import LARGEST_MICRO_BATCH, activation_bytes, state_bytes
    from pretrain.engine.zero.engine import DTYPES, check_with_deepspeed, layout_on
    from pretrain.engine.zero.layout import zero_layout

    config = job.config
    if on_gpu is None:
        on_gpu = torch.cuda.is_available()
        layout = layout_on(torch.device("cuda" if on_gpu else "cpu"), config, alone=ranks == 1)
    else:
        layout = zero_layout(config, "bf16" if on_gpu else "fp32", on_gpu, alone=ranks == 1)
        check_with_deepspeed(layout, config)
    shape, step_tokens, data_rows = job.describe(ranks)
    share = step_tokens / ranks
    micro = min(share, config.micro_batch_tokens or LARGEST_MICRO_BATCH["cuda" if on_gpu else "cpu"])
    states = state_bytes(shape, layout, ranks)
    activations = micro * activation_bytes(shape, layout, config.activation_checkpointing, on_gpu)
    # Weights and two moments in fp32, once by name and once in DeepSpeed's files, which also hold the model.
    checkpoint = shape.parameters * (24 + (DTYPES[layout.precision].itemsize if layout.stage in (1, 2) else 0))
    disk = checkpoint * (config.keep_checkpoints + 1) + 4 * shape.parameters
    files = ranks + (1 if layout.stage == 0 else 2 * ranks if layout.stage == 3 else ranks + 1) + 1
    continues = run.earlier() is not None and resume_step(run)
    start = f"continues from step {continues:,}" if continues else "step 0"
    rows = {
        "steps": f"{job.total_steps:,}" + (f", or {config.max_hours:g} hours" if config.max_hours else ""),
        "tokens": f"{step_tokens * job.total_steps:,.0f} in all, {step_tokens:,.0f} a step, {share:,.0f} for each rank",
        "epochs": f"{job.total_steps / job.steps_per_epoch:,.2f}",
        "learning rate": f"{config.lr:g}, {config.warmup_steps:,} warm-up steps, then {config.schedule}",
        "layout": f"{ranks} x {'GPU' if on_gpu else 'CPU'}, {layout}",
        "memory": f"about {format_bytes(states + activations)} for each rank: {format_bytes(states)} of state, "
        f"{format_bytes(activations)} for {micro:,.0f} tokens at once",
        "disk": f"about {format_bytes(disk)}: {config.keep_checkpoints} checkpoints of {format_bytes(checkpoint)}, "
        "one being written, and the model",
        "files": f"{files} in each checkpoint, under {run.checkpoints.folder}",
        "start": "already finished" if run.is_finished(job) else start,
    }
    show_table([("parameters", shape.parameters), *data_rows, *rows.items()])
    for note in layout.notes:
        warn(note)
    if share < BUSY_GPU_TOKENS:
        warn(
            f"A rank's share of {share:,.0f} tokens a step is too small to keep a GPU busy, "
            f"which takes about {BUSY_GPU_TOKENS:,}. Use fewer ranks or a larger global batch."
        )
    free = shutil.disk_usage(next(path for path in (run.path, *run.path.absolute().parents) if path.exists())).free
    if free < disk and not continues:
        warn(
            f"The disk of {run.path} has only {format_bytes(free)} free. Lower --keep-checkpoints, "
            "or choose another --out."
        )


def describe_run(run: RunFolder, thorough: bool) -> Json:
    description, holder = run.description(), live_holder(run.path)
    metrics, validation = (
        next(iter(collections.deque(read_log(path), 1)), None) for path in (run.metrics, run.validation)
    )
    resume = resume_step(run, thorough)
    return {
        "type": "run",
        "kind": description["kind"],
        "state": "running" if holder else "finished" if description.get("finished") else "stopped",
        "alive": holder is not None,
        "held_by": holder,
        "step": max(metrics["step"] if metrics else 0, resume or 0),
        "total_steps": description.get("total_steps"),
        "resume_step": resume,
        "checkpoints": sorted(run.checkpoints.steps()),
        "model": str(run.model) if run.model.exists() else None,
        "last_metrics": metrics,
        "last_validation": validation,
    }
