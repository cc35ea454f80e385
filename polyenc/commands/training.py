"""`polyenc pretrain` and `finetune`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from finetune import plan as finetuning
from finetune.config import with_added_rows
from finetune.evaluation.probe import RankingProbe
from polyenc.cli import Command
from polyenc.flags import add_output, add_settings, given_settings, not_negative
from pretrain import job as pretraining
from pretrain.config import PretrainConfig
from pretrain.engine.cluster.placement import ALONE, find_placement
from pretrain.engine.config import TrainingConfig
from pretrain.engine.job import Job
from pretrain.engine.lifecycle.branching import Branch
from pretrain.engine.lifecycle.reports import show_plan, show_settings
from pretrain.engine.mirror.background import check_mirror
from pretrain.engine.mirror.download import path_or_url
from pretrain.engine.recipes import Values
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.start import checked, local_ranks, start


class _Kind(NamedTuple):
    settings: Callable[[], type[TrainingConfig]]
    recipes: Path
    # From the recipe and the flags.
    given_values: Callable[[str | None, Values], Values]
    # From those values over a parent's, the run, the recipe and the flags.
    plan: Callable[[Values, RunFolder, str | None, Values], Job]


KINDS = {
    "pretrain": _Kind(
        lambda: PretrainConfig,
        pretraining.RECIPES,
        pretraining.given_values,
        lambda values, run, *_: pretraining.plan_pretraining(values, run, RankingProbe.read),
    ),
    "finetune": _Kind(with_added_rows, finetuning.RECIPES, finetuning.given_values, finetuning.plan_finetuning),
}
# Once training has started, the loop handles Ctrl-C itself, and saves.
_NOT_STARTED = "Training had not started, so the run's folder is unchanged."


def _define_training(kind: _Kind, parser: argparse.ArgumentParser) -> None:
    names = ", ".join(sorted(path.stem for path in kind.recipes.glob("*.yaml")))
    parser.add_argument(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help=f"A YAML file, or one of: {names}. Its keys replace the defaults below.",
    )
    add_output(parser, "RUN", "The run's folder. The same command resumes it.")
    text = "Branch from a checkpoint of this run or --mirror URL, with its optimizer, data position and settings."
    parser.add_argument("--from", dest="parent", type=path_or_url, metavar="RUN", help=text)
    text = "That checkpoint's step. Default: the newest, or the last good one of a run that diverged."
    parser.add_argument("--from-step", type=not_negative, metavar="N", help=text)
    add_settings(parser, kind.settings())
    parser.add_argument("--dry-run", action="store_true", help="Check everything; print the settings and the plan.")


def prepare_training(
    args: argparse.Namespace, for_slurm: bool = False
) -> tuple[TrainingConfig, Callable[[], Job], RunFolder]:
    """The settings as given, a way to resolve them against the data, and the run's folder."""
    kind, run = KINDS[args.command], RunFolder(args.out, args.overwrite)
    flags = given_settings(args, settings := kind.settings())
    branch = Branch.of(run, args.parent, args.from_step, args.command, settings)
    if branch is None:
        values = kind.given_values(args.recipe, flags)
        return settings.build(values), partial(kind.plan, values, run, args.recipe, flags), run
    inherited = branch.inherited(settings)
    # These decide which parts of a recipe apply.
    model = {key: inherited[key] for key in ("arch", "init") if inherited.get(key) and key not in flags}
    given = {key: value for key, value in kind.given_values(args.recipe, model | flags).items() if key not in model}
    values = branch.values(given, settings, starts_ranks=not for_slurm and find_placement() is ALONE)
    return settings.build(values), partial(branch.plan, partial(kind.plan, values, run, args.recipe, flags), given), run


def _run_training(args: argparse.Namespace) -> int:
    config, plan, run = prepare_training(args)
    if not args.dry_run:
        return start(config, plan, run, args.argv)
    placement = find_placement()
    if placement.rank == 0:
        job = checked(plan, run)
        check_mirror(job.config, run)
        show_settings(job, given_settings(args, type(config)))
        show_plan(job, run, (job.config.nproc or local_ranks(job.config)) if placement is ALONE else placement.size)
    return 0


PRETRAIN = Command(partial(_define_training, KINDS["pretrain"]), _run_training, _NOT_STARTED)
FINETUNE = Command(partial(_define_training, KINDS["finetune"]), _run_training, _NOT_STARTED)
