"""`polyenc submit` and `polyenc doctor`."""

import argparse
from pathlib import Path

from finetune.data.examples import RowOptions, TaskOptions
from polyenc.cli import Command, parse
from polyenc.commands.data import shard_build, shard_config
from polyenc.commands.training import KINDS, prepare_training
from polyenc.doctor.checks import LAYOUT_KEYS, TIMED_KEYS, examine, trial_settings
from polyenc.flags import add_settings, given_settings, positive
from polyenc.serving.config import ServeConfig
from polyenc_core.console import log, say
from polyenc_core.errors import UserError
from polyenc_core.hub import could_be_hub_id
from polyenc_core.storage import check_writable
from pretrain.config import PretrainConfig
from pretrain.engine.config import TrainingConfig
from pretrain.engine.recipes import Values
from pretrain.engine.saving.run_folder import RunFolder
from shards.build.destinations import local_folder
from shards.build.stages import Build
from shards.build.vocabulary import plan_tokenizer
from shards.config import TokenizerConfig
from slurm import preflight, submission, sweep
from slurm.predecessors import Predecessors
from slurm.script import Script, quote
from slurm.site import PROFILE_VARIABLE, Site
from slurm.work import TRAINING, Work


def _job_id(text: str) -> str:
    return str(positive(text))


def _define_submit(parser: argparse.ArgumentParser) -> None:
    parser.usage = "polyenc submit [FLAG]... -- COMMAND ..."
    parser.add_argument("inner", nargs=argparse.REMAINDER, metavar="COMMAND", help="Any command, with its flags.")
    parser.add_argument(
        "--profile", type=Path, metavar="FILE", help=f"A site's values for these keys. Default: ${PROFILE_VARIABLE}."
    )
    add_settings(parser, Site)
    parser.add_argument("--array", type=positive, metavar="N", help="Run the stages of shard as arrays of N tasks.")
    parser.add_argument(
        "--after", type=_job_id, action="append", default=[], metavar="JOB", help="Start once this job has succeeded."
    )
    text = "Train with each of these values, in a run at OUT/NAME. Repeat it for every combination of several keys."
    parser.add_argument("--sweep", action="append", default=[], metavar="KEY=V1,V2,...", help=text)
    parser.add_argument("--dry-run", action="store_true", help="Check everything and print the script.")
    text = "For --dry-run: an earlier job will write this, so it may be missing. May be repeated."
    parser.add_argument("--assume", action="append", default=[], metavar="OUT", help=text)


def _inner_command(args: argparse.Namespace) -> argparse.Namespace:
    argv = args.inner[1:] if args.inner[:1] == ["--"] else args.inner
    argv = argv[1:] if argv[:1] == ["polyenc"] else argv
    if not argv or argv[0] == "submit":
        raise UserError("Name the command to run after --, as in: polyenc submit -- pretrain --data D --out R")
    inner = parse(argv)[1]
    if getattr(inner, "dry_run", False):
        raise UserError(f"A job that runs {inner.command} --dry-run would do nothing. Put --dry-run before the --.")
    if args.assume and not args.dry_run:
        raise UserError("--assume is for --dry-run. To submit, name the job that writes it with --after.")
    if args.array and (inner.command != "shard" or inner.stage):
        raise UserError("--array runs every stage of shard. It takes no other command, and no --stage.")
    if args.sweep and inner.command not in TRAINING:
        raise UserError(f"--sweep varies the settings of pretrain or finetune, not of {inner.command}. Leave it out.")
    return inner


def _given(inner: argparse.Namespace) -> tuple[type[TrainingConfig], Values]:
    """A training's settings, and the values in its flags and recipe."""
    kind = KINDS[inner.command]
    return kind.settings(), kind.given_values(inner.recipe, given_settings(inner, kind.settings()))


def _check(inner: argparse.Namespace, site: Site, inputs: preflight.Inputs) -> Path | None:
    """Returns the folder of intermediate files, where the command has one."""
    if inner.command in TRAINING:
        run = RunFolder(inner.out, inner.overwrite)
        inputs.parent(None if run.earlier() else inner.parent, inner.from_step)
        if inputs.are_all_there:  # A branch takes its settings from its parent.
            preflight.check_training(*prepare_training(inner, for_slurm=True), site, inputs)
        else:
            preflight.check_without_parent(*_given(inner), run, inputs)
    elif inner.command == "shard":
        options = shard_config(inner)
        build = Build(inner.inputs, inner.out, options, inner.overwrite)
        inputs.models(options.tokenizer, weights=False)
        inputs.corpora(inner.inputs, options)
        if inputs.are_all_there:
            shard_build(inner, options).check()
        return build.scratch
    elif inner.command == "tokenizer":
        settings = TokenizerConfig.build(given_settings(inner, TokenizerConfig))
        inputs.corpora(inner.inputs, settings)
        if inputs.are_all_there:
            plan_tokenizer(inner.inputs, inner.out, settings, inner.overwrite)
    elif inner.command == "evaluate":
        preflight.refuse_nproc(inner.nproc if inner.nproc > 1 else None)
        inputs.task_files(TaskOptions.build(given_settings(inner, TaskOptions)), inner.data)
        inputs.rankers(*inner.models)
    elif inner.command == "mine":
        inputs.task_files(TaskOptions.build(given_settings(inner, TaskOptions)), inner.data)
        inputs.rankers(inner.model)
    elif inner.command in ("index", "rank"):
        RowOptions.build(given_settings(inner, RowOptions))
        inputs.files(inner.candidates)
        inputs.indexes(getattr(inner, "index", None))
        inputs.rankers(inner.model, getattr(inner, "rerank", None))
    elif inner.command == "serve":
        ServeConfig.build(given_settings(inner, ServeConfig))
        inputs.indexes(inner.index)
        inputs.rankers(inner.model, inner.rerank)
    elif inner.command == "import-parlai":
        inputs.paths(inner.file)
    elif inner.command == "export":
        (inputs.models if could_be_hub_id(inner.model) and inner.to else inputs.paths)(inner.model)
    elif inner.command == "inspect":
        inputs.paths(*inner.paths)
    elif inner.command == "doctor":
        _trial(inner)
    return None


def _resume_command(args: argparse.Namespace, inner: argparse.Namespace) -> list[str]:
    """For this one job: without its predecessors, and without an --overwrite that would remove the run so far."""
    words = [word for word in args.argv[: -len(args.inner)] if word not in ("--", "--dry-run")]
    flags = sweep.without_flags(words, ("--after", "--assume", "--sweep"))
    return ["polyenc", *flags, "--", *(w for w in inner.argv if w != "--overwrite" or inner.command not in TRAINING)]


def _scripts(args: argparse.Namespace, inner: argparse.Namespace, site: Site, earlier: Predecessors) -> list[Script]:
    out = local_folder(inner.out) if getattr(inner, "out", None) else None
    for output in filter(None, (out, getattr(inner, "rankings", None), getattr(inner, "mistakes", None))):
        check_writable(output, output.absolute().parent)
    work = Work(inner.argv, out, scratch=_check(inner, site, preflight.Inputs(earlier)))
    return submission.scripts_for(work, site, _resume_command(args, inner), args.array)


def _swept(args: argparse.Namespace, inner: argparse.Namespace) -> list[argparse.Namespace]:
    settings, values = _given(inner)
    grid = sweep.read_grid(args.sweep, settings, given_settings(inner, settings))
    commands = sweep.commands(inner.argv, inner.out, grid, values.get("mirror"))
    return [parse(argv)[1] for argv in commands]


def _run_submit(args: argparse.Namespace) -> None:
    flags, inner = given_settings(args, Site), _inner_command(args)
    work = Work(inner.argv, None)
    site = work.fit(Site.load(args.profile, flags, work.uses_gpus), set(flags))
    preflight.use_the_jobs_hub_cache(site)
    commands = _swept(args, inner) if args.sweep else [inner]
    jobs = submission.read_queue(args.after, args.dry_run)
    predecessors, checked = Predecessors(args.after, jobs, args.assume), []
    for number, command in enumerate(commands, 1):
        if args.sweep:
            log(f"Checking {command.out}, run {number} of {len(commands)}.")
        checked.append(_scripts(args, command, site, predecessors))
        if not args.dry_run:
            submission.already_queued(checked[-1][-1], predecessors, jobs or [])
    if args.dry_run:
        submission.print_scripts([script for scripts in checked for script in scripts], args.after)
    else:
        for scripts in checked:
            say(submission.submit(scripts, args.after, predecessors, jobs or [], args.shell_environment))
    if args.sweep:
        log(f"Once the runs have finished, `polyenc inspect {quote(inner.out)}` ranks the results.")


def _define_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), metavar="FOLDER", help="Where runs will go. Default: here."
    )
    parser.add_argument(
        "--train", action="store_true", help="Also train for about two minutes, check the results, and time them."
    )
    keys = ", ".join([*LAYOUT_KEYS, *TIMED_KEYS])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=f"For --train: {keys}.")


def _trial(args: argparse.Namespace) -> Values | None:
    if args.set and not args.train:
        raise UserError("--set changes the runs of --train. Add --train, or leave --set out.")
    return trial_settings(given_settings(args, PretrainConfig)) if args.train else None


SUBMIT = Command(_define_submit, _run_submit, "`squeue --me` shows whether a job was submitted.")
DOCTOR = Command(_define_doctor, lambda args: examine(args.folder, args.argv, _trial(args)))
