"""`polyenc export`."""

import argparse
import shutil
import tempfile
from pathlib import Path

from finetune.exporting import FORMATS
from finetune.formats import RANKER
from polyenc.cli import Command
from polyenc.flags import add_output, positive
from polyenc_core.console import log, say, warn
from polyenc_core.errors import UserError
from polyenc_core.hub import check_upload, upload
from polyenc_core.settings import refuse_changes
from polyenc_core.storage import FolderKind, is_plain_name, staged
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import ENCODER
from shards.formats import RUN
from shards.locating import locate_model

_MODEL_KINDS = (RANKER, ENCODER, *(row.kind for row in FORMATS.values()))


def _define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A run or a model's folder; with --to, also a Hub id.")
    add_output(parser, "DIR", "The model's folder.")
    text = "A run's checkpoint. Default: the best of a fine-tuning, or else the newest."
    parser.add_argument("--step", type=positive, metavar="N", help=text)
    parser.add_argument("--to", choices=FORMATS, help="Convert it for other software. Default: polyenc's own format.")
    text = "Then upload DIR to this repository of the Hugging Face Hub. A new one is private."
    parser.add_argument("--push", metavar="HUB_ID", help=text)


def _kind_of(folder: Path) -> FolderKind | None:
    return next((kind for kind in _MODEL_KINDS if kind.is_at(folder)), None)


def _own_names(folder: Path, kind: FolderKind) -> list[str]:
    """What polyenc wrote there. A user's own files are neither copied nor uploaded."""
    names = [*filter(is_plain_name, kind.read(folder).get("files") or []), kind.marker]
    if lost := [name for name in names if not (folder / name).exists()]:
        raise UserError(f"The model {folder} is damaged: {lost[0]} is missing. Copy it again, or export it again.")
    return names


def _checkpoint(run: RunFolder, step: int | None) -> Path:
    if diverged := run.description().get("diverged"):
        warn(f"{run.path} has diverged; step {diverged['from_step']:,} was its last good one.")
        step = step or (diverged["from_step"] if run.description()["kind"] == "pretrain" else None)
    return run.checkpoints.for_export(step)


def _write_checkpoint(run: RunFolder, checkpoint: Path, out: Path) -> None:
    from finetune.job import FinetuneJob
    from pretrain.job import PretrainJob

    (PretrainJob if run.description()["kind"] == "pretrain" else FinetuneJob).export(run, checkpoint, out)


def _export_run(run: RunFolder, args: argparse.Namespace) -> None:
    checkpoint, kind = _checkpoint(run, args.step), ENCODER if run.description()["kind"] == "pretrain" else RANKER
    if kind.is_at(args.out) and not args.overwrite:
        from pretrain.model_card import checkpoint_fingerprint

        before = kind.read(args.out)
        same = before.get("checkpoint") == checkpoint_fingerprint(checkpoint)
        change = f"it holds other weights (of a step {before.get('step')}) than {checkpoint}"
        refuse_changes(args.out, [] if same else [change])
        log(f"{args.out} is already finished.")
        return
    _write_checkpoint(run, checkpoint, args.out)
    log(f"Wrote the model of {checkpoint} to {args.out}.")


def _copy_model(folder: Path, args: argparse.Namespace) -> None:
    if (kind := _kind_of(folder)) is None:
        cause = "is no run, and no model that polyenc wrote" if folder.exists() else "does not exist"
        raise UserError(f"{args.model} {cause}. Check the path, or convert a Hugging Face model with --to.")
    names = _own_names(folder, kind)
    if kind.is_at(args.out) and (not args.overwrite or args.out.samefile(folder)):
        same = kind.read(args.out) == kind.read(folder)
        refuse_changes(args.out, [] if same else [f"it holds another model than {folder}"])
        log(f"{args.out} is already finished.")
        return
    with staged(args.out, kind) as aside:
        for name in names:
            (shutil.copytree if (folder / name).is_dir() else shutil.copyfile)(folder / name, aside / name)
    log(f"Copied {folder} to {args.out}.")


def _convert(run: RunFolder | None, args: argparse.Namespace) -> None:
    FORMATS[args.to].check_installed(args.to)
    from finetune.exporting.converting import convert

    if run is None or (args.step is None and run.description().get("finished") and _kind_of(run.model)):
        convert(locate_model(args.model), args.model, args.to, args.out, args.overwrite)
        return
    checkpoint = _checkpoint(run, args.step)
    with tempfile.TemporaryDirectory() as scratch:
        _write_checkpoint(run, checkpoint, Path(scratch) / "model")
        convert(Path(scratch) / "model", str(checkpoint), args.to, args.out, args.overwrite)


def _run(args: argparse.Namespace) -> None:
    folder = Path(args.model)
    run = RunFolder(folder) if (folder / RUN.marker).exists() else None
    if args.step and run is None:
        raise UserError(f"--step chooses a checkpoint of a run, and {args.model} is no run. Leave it out.")
    if args.push is not None:
        check_upload(args.push)
    if args.to:
        _convert(run, args)
    elif run:
        _export_run(run, args)
    else:
        _copy_model(folder, args)
    if args.push is not None and (kind := _kind_of(args.out)):
        log(f"Uploading {args.out} to {args.push}.")
        say(upload(args.out, _own_names(args.out, kind), args.push))


EXPORT = Command(_define, _run)
