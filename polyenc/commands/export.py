"""`polyenc export`."""

import argparse
import tempfile
from pathlib import Path

from finetune.export import FORMATS, convert
from finetune.formats import RANKER, is_finished
from polyenc.cli import Command
from polyenc.flags import add_output, positive
from polyenc_core.console import log, say, warn
from polyenc_core.errors import UserError, check_extra
from polyenc_core.hub import check_upload, upload
from polyenc_core.storage import JOURNAL, FolderKind, copy_file, staged
from polyenc_core.written_files import Record, unchanged
from pretrain.engine.saving.run_files import check_not_of_a_run
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import ENCODER, RUN
from pretrain.model.locating import locate_model

_CARD = "README.md"
_MODEL_KINDS = (RANKER, ENCODER, *(row.kind for row in FORMATS.values()))


def _define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A run or a model's folder; with --to, also a Hub id.")
    add_output(parser, "DIR", "The model's folder.")
    text = "A run's checkpoint. Default: the best of a fine-tuning, or else the newest."
    parser.add_argument("--step", type=positive, metavar="N", help=text)
    parser.add_argument("--to", choices=FORMATS, help="Convert it for other software. Default: polyenc's format.")
    text = "Then upload DIR to this repository of the Hugging Face Hub. A new one is private."
    parser.add_argument("--push", metavar="HUB_ID", help=text)


def _kind_of(folder: Path) -> FolderKind | None:
    return next((kind for kind in _MODEL_KINDS if kind.is_at(folder)), None)


def _written(folder: Path, kind: FolderKind) -> Record:
    """A user's files there are neither copied nor uploaded."""
    record = kind.written(folder)
    record.pop(JOURNAL, None)
    if lost := [name for name in record if name != _CARD and not (folder / name).is_file()]:
        raise UserError(f"The model {folder} is damaged: {lost[0]} is missing. Copy it again, or export it again.")
    return record


def _push(folder: Path, kind: FolderKind, hub_id: str) -> None:
    record = _written(folder, kind)
    checked = {name: entry for name, entry in record.items() if entry.sha256 or not (folder / name).exists()}
    changed = checked.keys() - unchanged(folder, checked)
    if others := sorted(changed - {_CARD}):
        raise UserError(
            f"{folder / others[0]} has changed since polyenc wrote it, so nothing was uploaded. "
            "Export the model again, or upload the folder yourself with `hf upload`."
        )
    if changed and (folder / _CARD).exists():
        log(f"The model card was edited, so it is left out. To add it: hf upload {hub_id} {folder / _CARD} {_CARD}")
    log(f"Uploading {folder} to {hub_id}.")
    say(upload(folder, sorted(record.keys() - changed), hub_id))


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
    from pretrain.model_card import checkpoint_fingerprint

    checkpoint, kind = _checkpoint(run, args.step), ENCODER if run.description()["kind"] == "pretrain" else RANKER
    wanted = {"checkpoint": checkpoint_fingerprint(checkpoint)}
    if is_finished(args.out, kind, args.overwrite, wanted, f"other weights than {checkpoint}"):
        return
    _write_checkpoint(run, checkpoint, args.out)
    log(f"Wrote the model of {checkpoint} to {args.out}.")


def _copy_model(folder: Path, args: argparse.Namespace) -> None:
    if (kind := _kind_of(folder)) is None:
        cause = "is no run, and no model that polyenc wrote" if folder.exists() else "does not exist"
        raise UserError(f"{args.model} {cause}. Check the path, or convert a Hugging Face model with --to.")
    names = [name for name in _written(folder, kind) if (folder / name).exists()]
    if is_finished(args.out, kind, args.overwrite, kind.read(folder), f"another model than {folder}"):
        return
    with staged(args.out, kind) as tmp_folder:
        for name in names:
            (tmp_folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy_file(folder / name, tmp_folder / name)
    log(f"Copied {folder} to {args.out}.")


def _convert(run: RunFolder | None, args: argparse.Namespace) -> None:
    check_extra(f"--to {args.to}", *FORMATS[args.to].needs)
    if run is None or (args.step is None and run.description().get("finished") and _kind_of(run.model)):
        convert(locate_model(args.model), args.model, args.to, args.out, args.overwrite)
        return
    checkpoint = _checkpoint(run, args.step)
    with tempfile.TemporaryDirectory() as scratch:
        _write_checkpoint(run, checkpoint, Path(scratch) / "model")
        convert(Path(scratch) / "model", str(checkpoint), args.to, args.out, args.overwrite)


def _has_only_its_model(run: RunFolder) -> bool:
    """The start was delivered, which has no checkpoint; or the checkpoints were deleted."""
    is_finished = run.description().get("finished") and run.model.exists()
    return bool(is_finished and (run.exported_step() == 0 or not run.checkpoints.steps()))


def _run(args: argparse.Namespace) -> None:
    folder = Path(args.model)
    run = RunFolder(folder) if (folder / RUN.marker).exists() else None
    if args.step and run is None:
        raise UserError(f"--step chooses a checkpoint of a run, and {args.model} is no run. Leave it out.")
    if args.push is not None:
        check_upload(args.push)
    is_in_place = args.out.resolve() == (run.model if run else folder).resolve() and not (args.step or args.to)
    if is_in_place and _kind_of(args.out):
        log(f"{args.out} is already finished.")
    else:
        check_not_of_a_run(args.out)
        if args.to:
            _convert(run, args)
        elif run and args.step is None and _has_only_its_model(run):
            _copy_model(run.model, args)
        elif run:
            _export_run(run, args)
        else:
            _copy_model(folder, args)
    if args.push is not None and (kind := _kind_of(args.out)):
        _push(args.out, kind, args.push)


EXPORT = Command(_define, _run)
