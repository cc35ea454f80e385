"""`polyenc doctor --train`: short real runs on these ranks, compared with the same runs on one CPU in fp32."""

import io
import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

import torch
import yaml
from torch import Tensor

from finetune.plan import plan_finetuning
from finetune.search.ranker import Ranker
from polyenc.doctor.trial_data import first_exchanges, write_conversations
from polyenc.doctor.trial_report import Comparison, Findings, Speed
from polyenc_core.console import log
from polyenc_core.errors import RunFailed, writing
from polyenc_core.processes import die_with_parent, peak_resident_bytes, polyenc_command
from polyenc_core.storage import nearest_existing, write_text
from pretrain.engine.cluster import stopping
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig
from pretrain.engine.hardware.speed import remember_speed
from pretrain.engine.job import Job
from pretrain.engine.loop import train
from pretrain.engine.recipes import Values
from pretrain.engine.saving.run_folder import RunFolder, read_log
from pretrain.engine.saving.tensors import WEIGHT, StoredTensors
from pretrain.engine.start import checked
from pretrain.engine.zero.engine import zero_config_on
from pretrain.job import plan_pretraining

_PLANS: dict[str, Callable[[Values, RunFolder], Job]] = {"pretrain": plan_pretraining, "finetune": plan_finetuning}
_CONVERSATIONS, _VOCABULARY = 10_000, 30_000
_TRAIN_EXAMPLES, _RANKED_EXAMPLES = 200, 20
_STEPS = 6
# Without dropout, every device and layout has the same gradient. This epsilon keeps Adam from magnifying rounding.
_COMPARED = {"steps": _STEPS, "dropout": 0, "schedule": "constant", "warmup_steps": 0, "epsilon": 1e-4, "log_steps": 1}
_PRETRAINING = {"size": "tiny", "objectives": "joint", "lr": 2e-3, "valid_tokens": 1000}
_FINETUNING = {"arch": "poly", "codes": 8, "lr": 1e-4, "valid_epochs": 10}
# The timed model's size, tokens for each rank, and steps.
_TIMED = {"cuda": ("base", 32_000, 100), "cpu": ("mini", 2048, 16)}
# These would make a command one of this job's ranks.
_LAUNCHERS_VARIABLES = ("SLURM_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "POLYENC_RENDEZVOUS", "TORCHELASTIC_")


def _run_on_one_cpu(*argv: object) -> None:
    """In a new process, since DeepSpeed keeps to the first kind of device that it finds."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS_VARIABLES)}
    ended = subprocess.run(
        polyenc_command([str(word) for word in argv]),
        env={**env, "CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=partial(die_with_parent, os.getpid()),
    )
    if stopping.received():
        raise RunFailed("The doctor was interrupted.")
    if ended.returncode:
        raise RunFailed(f"`polyenc {argv[0]}` failed on the CPU, with exit code {ended.returncode}:\n{ended.stderr}")


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _losses(run: RunFolder) -> Tensor:
    return torch.tensor([line["loss"] or torch.nan for line in read_log(run.metrics)])


def _stored(run: RunFolder, step: int, part: str) -> Tensor:
    tensors = StoredTensors(run.checkpoints.path(step), part)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _gradients(run: RunFolder) -> Tensor:
    """Adam's first moment, a running mean of all steps' gradients."""
    return _stored(run, _STEPS, "exp_avg")


def _updates(run: RunFolder) -> Tensor:
    """How the weights changed after the step at which the run resumed."""
    return _stored(run, _STEPS, WEIGHT) - _stored(run, _STEPS // 2, WEIGHT)


class _Trial:
    """Every rank calls every method."""

    def __init__(self, folder: Path, ranks: Ranks, layout_keys: Values) -> None:
        self.folder, self.ranks, self.layout_keys = folder, ranks, layout_keys
        config = TrainingConfig.build(layout_keys)
        self.zero = ranks.on_each(lambda: zero_config_on(ranks.device, config, alone=ranks.size == 1))[0]
        self.text, self.shards, self.pairs = folder / "text.jsonl", folder / "shards", folder / "pairs.jsonl"

    def announce(self, stage: str) -> None:
        if self.ranks.is_first:
            log(f"\n{stage}")

    def write_inputs(self) -> None:
        write_conversations(self.text, _CONVERSATIONS)
        _run_on_one_cpu("shard", self.text, "--out", self.shards, "--vocab-size", _VOCABULARY, "--set", "workers=1")
        pairs = ({"context": one, "response": other} for one, other in first_exchanges(self.text, _TRAIN_EXAMPLES))
        write_text(self.pairs, "".join(json.dumps(pair) + "\n" for pair in pairs))

    def write_fp16_config(self) -> str:
        """DeepSpeed's first loss scale overflows, and the steps that it then skips would not be skipped on the CPU."""
        zero, path = self.zero.deepspeed_config["zero_optimization"], self.folder / "fp16.json"
        write_text(path, json.dumps({"zero_optimization": zero, "fp16": {"enabled": True, "initial_scale_power": 8}}))
        return str(path)

    def train(self, kind: str, name: str, values: Values) -> RunFolder:
        run = RunFolder(self.folder / name)
        job = self.ranks.on_first(lambda: checked(partial(_PLANS[kind], {**self.layout_keys, **values}, run), run))
        with redirect_stdout(io.StringIO()):  # Fine-tuning ends with a table, which says nothing about made-up text.
            if train(job, run, self.ranks):
                raise KeyboardInterrupt
        return run

    def compare_training(self, kind: str, values: Values, **trial_keys: object) -> list[Comparison]:
        """The run on these ranks stops halfway and resumes. The run on the CPU does not."""
        values, recipe = {**_COMPARED, **values}, self.folder / f"{kind}.yaml"
        if self.zero.precision == "fp16":
            trial_keys |= {"ds_config": self.ranks.on_first(self.write_fp16_config), "zero_stage": None}
        for steps in (_STEPS // 2, _STEPS):
            run = self.train(kind, kind, {**values, **trial_keys, "steps": steps})

        def compare() -> list[Comparison]:
            reference = RunFolder(self.folder / f"{kind}-on-cpu")
            write_text(recipe, yaml.safe_dump(values))
            log("The same on one CPU.")
            _run_on_one_cpu(kind, recipe, "--out", reference.path, "--nproc", 1, "--save-steps", _STEPS // 2)
            return [
                Comparison(kind, name, _relative_error(read(run), read(reference)), self.zero.precision)
                for name, read in (("losses", _losses), ("gradients", _gradients), ("updates", _updates))
            ]

        return self.ranks.on_first(compare)

    def compare_ranking(self, model: Path) -> Comparison:
        contexts, responses = zip(
            *self.ranks.on_first(lambda: first_exchanges(self.text, _RANKED_EXAMPLES)), strict=True
        )

        def scores(device: torch.device) -> Tensor:
            ranker = Ranker.load(model, device, precision="fp32" if self.zero.precision == "fp32" else "auto")
            answers = ranker.rank([[text] for text in contexts], responses, top=len(responses))
            table = torch.tensor([[result.score for result in sorted(row, key=lambda r: r.id)] for row in answers])
            return table - table.mean(1, keepdim=True)  # Only the differences between candidates matter.

        errors = self.ranks.on_each(lambda: _relative_error(scores(self.ranks.device), scores(torch.device("cpu"))))
        # Ranking never uses bf16, so it is held to fp16's tolerance.
        return Comparison("rank", "scores", float(torch.tensor(errors).max()), "fp16")

    def measure_speed(self, timed_keys: Values) -> Speed:
        size, tokens, steps = _TIMED[self.ranks.device.type]
        values = {
            "encoder": "bert",
            "size": size,
            "global_batch_tokens": tokens * self.ranks.size,
            "steps": steps,
            **timed_keys,
        }
        # Each line of metrics must hold as many steps of one objective as of the other.
        values["log_steps"] = max(2, int(values["steps"]) // 20 * 2)
        self.announce(f"5/5: Timing BERT-{values['size']}.")
        fixed = {"data": [str(self.shards)], "warmup_steps": int(values["steps"]), "valid_tokens": 2000}
        run = self.train("pretrain", "timed", {**values, **fixed})
        host_bytes = max(self.ranks.gather(peak_resident_bytes()))
        speed = self.ranks.on_first(lambda: Speed.of(run, self.ranks.size, host_bytes))
        if self.ranks.is_first:
            shape, _ = plan_pretraining({**values, **fixed}, run).describe()
            flops = shape.token_flops * speed.metrics["tokens_per_second"]
            remember_speed(self.ranks.device, self.ranks.size, flops / self.ranks.size)
        return speed


def _scratch_folder(parent: Path, stack: ExitStack) -> Path:
    with writing(existing := nearest_existing(parent)):
        scratch = tempfile.TemporaryDirectory(prefix="polyenc-doctor-", dir=existing, ignore_cleanup_errors=True)
    return Path(stack.enter_context(scratch)).absolute()


def try_training(parent: Path, ranks: Ranks, layout_keys: Values, timed_keys: Values) -> Findings:
    """`layout_keys` apply to every run on these ranks, and `timed_keys` only to the one that is timed."""
    with ExitStack() as stack:
        folder = ranks.on_first(partial(_scratch_folder, parent, stack))
        trial = _Trial(folder, ranks, layout_keys)
        trial.announce(f"1/5: Making up some text in {folder}, which is removed afterwards.")
        ranks.on_first(trial.write_inputs)
        trial.announce("2/5: Pre-training a tiny model, saving it and resuming.")
        # The batches are small, and yet give every rank some work.
        inputs: Values = {"data": [str(trial.shards)], "global_batch_tokens": max(1024, 256 * ranks.size)}
        comparisons = trial.compare_training("pretrain", {**_PRETRAINING, **inputs})
        trial.announce("3/5: Fine-tuning it, saving it and resuming.")
        inputs = {"train": str(trial.pairs), "init": str(folder / "pretrain-on-cpu")}
        inputs["global_batch_size"] = min(max(16, ranks.size), _TRAIN_EXAMPLES // 2)
        # Compiling takes long, and pre-training has just checked it.
        comparisons += trial.compare_training("finetune", {**_FINETUNING, **inputs}, compile=False)
        trial.announce("4/5: Ranking.")
        comparisons.append(trial.compare_ranking(folder / "finetune"))
        return Findings(comparisons, trial.measure_speed(timed_keys), str(trial.zero), ranks.device.type == "cuda")
