"""Checking a command where it is submitted, so that a mistake costs seconds and not a night in the queue.

No GPU is needed. Hub models are fetched on the way, since compute nodes are often offline.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from pydantic import ValidationError

from finetune.config import FinetuneConfig
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.formats import INDEX
from finetune.sources import open_source
from polyenc_core.console import format_bytes, log, warn
from polyenc_core.errors import UserError
from polyenc_core.storage import check_target
from polyenc_core.urls import is_url, redact
from pretrain.config import PretrainConfig
from pretrain.engine.config import TrainingConfig
from pretrain.engine.job import Job
from pretrain.engine.lifecycle.reports import show_plan
from pretrain.engine.mirror.background import check_mirror
from pretrain.engine.mirror.download import open_parent
from pretrain.engine.mirror.store import check_url
from pretrain.engine.recipes import Values
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.start import checked
from pretrain.engine.zero.config import zero_config
from pretrain.formats import RUN
from pretrain.model.locating import locate_model
from shards.build.plan import survey
from shards.config import CorpusOptions
from shards.shard_set import ShardSet
from shards.text.files.inputs import expand_corpus, expand_inputs
from slurm import client
from slurm.predecessors import Predecessors
from slurm.site import Site, option_name

_HUB_VARIABLES = ("HF_HOME", "HF_HUB_CACHE")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_MEMORY_HEADROOM = 1.25


def use_the_jobs_hub_cache(site: Site) -> None:
    os.environ.update({name: value for name, value in site.variables.items() if name in _HUB_VARIABLES})


class Inputs:
    """Checks each input that is there already, and notes whether any is still to come."""

    def __init__(self, predecessors: Predecessors) -> None:
        self._predecessors = predecessors
        self.are_all_there = True

    def _check(self, names: Iterable[str | Path | None], check: Callable[[str], object]) -> list[str]:
        """Returns those that are there."""
        given, present = [str(name) for name in names if name is not None], []
        for name in given:
            if self._predecessors.will_write(name):
                continue
            try:
                check(name)
            except UserError as error:
                if not self._predecessors.may_write_anything:
                    raise
                warn(f"Unless an --after job writes {redact(name)}, this job will fail: {error}")
            else:
                present.append(name)
        self.are_all_there &= present == given
        return present

    def files(self, *names: str | Path | None) -> None:
        self._check(names, lambda name: expand_inputs([name]))

    def paths(self, *names: str | Path | None) -> None:
        self._check(names, _must_exist)

    def parent(self, name: str | Path | None, step: int | None) -> None:
        """Slurm's queue does not show which job writes a copy in an object store."""
        if not isinstance(name, str):
            self.paths(name)
            return
        check_url(name, "--from")
        if self._predecessors.will_write(name):  # By --assume.
            self.are_all_there = False
        elif self._predecessors.ids:
            try:
                open_parent(name).checkpoints.whole_step(step, "--from-step")
            except UserError as error:
                warn(f"Unless an --after job writes {name}, this job will fail: {error}")
                self.are_all_there = False

    def corpora(self, names: Sequence[str], options: CorpusOptions) -> None:
        """The whole command's check reads them too, so they are only read here if that must wait."""
        present = self._check(names, lambda name: expand_corpus([name]))
        if present and not self.are_all_there:
            survey(present, options)

    def task_files(self, options: TaskOptions, *names: str | None) -> None:
        """The first example shows a wrong format or a missing column."""
        side_files = [name for name in (options.answers, options.candidates) if name]
        if self._check(side_files, lambda name: expand_inputs([name])) == side_files:
            self._check(names, lambda name: next(read_examples(name, options)))
        else:
            self.files(*names)

    def rankers(self, *names: str | None) -> None:
        self._check(names, lambda name: open_source(name).check())

    def indexes(self, *names: Path | None) -> None:
        self._check(names, lambda name: INDEX.read(Path(name)))

    def shard_sets(self, names: Sequence[str]) -> None:
        self._check(names, lambda name: ShardSet(name).check_present())

    def models(self, *names: str | None, weights: bool = True) -> None:
        self._check(names, lambda name: locate_model(name, weights))


def _must_exist(name: str) -> None:
    if not is_url(name) and not Path(name).exists():
        raise UserError(f"{name} does not exist. Check the path.")


def refuse_nproc(nproc: int | None) -> None:
    if nproc is not None:
        raise UserError(
            "Slurm starts the ranks, one for each GPU or node. Leave out --nproc, and give --gpus-per-node."
        )


def _default_memory(site: Site) -> float:
    """The bytes that a job gets on each node without asking. A partition's default comes before the cluster's."""
    name = site.partition or os.environ.get("SBATCH_PARTITION")
    wanted = f"PartitionName={name.partition(',')[0]} " if name else " Default=YES "
    try:
        partition = next((line for line in client.show("partition").splitlines() if wanted in line), "")
        cluster = client.show("config")
    except client.Refusal:  # A dry run works without Slurm.
        return math.inf
    if "OverSubscribe=EXCLUSIVE" in partition:
        return math.inf
    counts = {"GPU": site.gpus, "CPU": site.task_cpus * site.tasks_per_node, "Node": 1}
    for settings in (partition, cluster):
        for unit, count in counts.items():
            if count and (megabytes := re.search(rf"DefMemPer{unit} *= *([1-9]\d*)", settings)):
                return int(megabytes[1]) * _UNITS["M"] * count
    return math.inf


def _given_memory(site: Site) -> float:
    if site.mem:
        number, unit = site.mem.upper().rstrip("KMGT"), site.mem[-1].upper()
        return int(number) * _UNITS.get(unit, _UNITS["M"]) or math.inf  # 0 asks for all that a node has.
    asks_otherwise = {"mem-per-cpu", "mem-per-gpu", "exclusive"} & set(map(option_name, site.sbatch))
    if asks_otherwise or any(name.startswith("SBATCH_MEM_PER_") for name in os.environ):
        return math.inf
    return _default_memory(site)


def _warn_if_short_of_memory(site: Site, node_bytes: float) -> None:
    """The script asks for none unless the user does, since some sites forbid --mem or do not schedule memory."""
    if (given := _given_memory(site)) < node_bytes:
        source = f"--mem {site.mem}" if site.mem else "the site's default"
        gigabytes = math.ceil(_MEMORY_HEADROOM * node_bytes / _UNITS["G"])
        warn(
            f"The job needs about {format_bytes(node_bytes)} of memory on each node, and {source} gives it "
            f"{format_bytes(given)}, so Slurm may kill it. Give --mem {gigabytes}G."
        )


def _check_inputs(config: TrainingConfig, run: RunFolder, inputs: Inputs) -> None:
    refuse_nproc(config.nproc)
    check_mirror(config, run)
    if isinstance(config, PretrainConfig):
        inputs.shard_sets(config.data + config.valid)
        inputs.files(*config.probe)
        inputs.models(config.init)
    elif isinstance(config, FinetuneConfig):
        inputs.task_files(config, config.train, config.valid)
        inputs.models(config.init)


def check_without_parent(settings: type[TrainingConfig], given: Values, run: RunFolder, inputs: Inputs) -> None:
    """For a branch whose parent is still to come: each key on its own, since the others are the parent's."""
    try:
        settings.build(given)
    except UserError as error:
        if not isinstance(cause := error.__context__, ValidationError) or cause.errors()[0]["loc"]:
            raise
    # A recipe may give a list's only item alone.
    lists: Values = {key: [value] for key, value in given.items() if settings.is_list(key) and isinstance(value, str)}
    _check_inputs(settings.model_construct(**given | lists), run, inputs)
    check_target(run.path, RUN)
    log("The parent run is still to be written. The settings are checked against it when the job starts.")


def check_training(config: TrainingConfig, plan: Callable[[], Job], run: RunFolder, site: Site, inputs: Inputs) -> None:
    _check_inputs(config, run, inputs)
    if inputs.are_all_there:
        job = checked(plan, run)
        with redirect_stdout(sys.stderr):
            rank_bytes = show_plan(job, run, site.node_range[1] * site.tasks_per_node, on_gpu=site.gpus > 0)
        _warn_if_short_of_memory(site, rank_bytes * site.tasks_per_node)
        return
    check_target(run.path, RUN)
    zero = zero_config(config, "bf16" if site.gpus else "fp32", on_gpu=site.gpus > 0)
    if config.ds_config:
        from pretrain.engine.zero.engine import check_with_deepspeed

        check_with_deepspeed(zero, config)
    log("Some inputs are still to be written. The settings are checked against them when the job starts.")
