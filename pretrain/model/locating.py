"""Finding what a MODEL argument means: a folder, a run, one of its milestones or a Hub id."""

import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from polyenc_core.errors import UserError, writing
from polyenc_core.fingerprints import fingerprint
from polyenc_core.hub import could_be_hub_id, download
from polyenc_core.model_guard import check_self_contained
from polyenc_core.processes import polyenc_command
from polyenc_core.storage import remove
from pretrain.formats import CHECKPOINT, RUN
from pretrain.model.model_files import read_json


def _exported(checkpoint: Path) -> Path:
    """Each machine exports it once, into its temporary folder. The run is only read."""
    run, content = checkpoint.resolve().parent.parent, CHECKPOINT.read(checkpoint)
    step, description = content["content"]["progress"]["step"], RUN.read(run)
    if not description.get("finished") and step not in description.get("kept_steps", []):
        raise UserError(
            f"{checkpoint} is no milestone of --keep-every, so its run will remove it. Keep its model: "
            f"polyenc export {run} --step {step} --out DIR"
        )
    cache = Path(tempfile.gettempdir()) / f"polyenc-{os.getuid()}" / "models"
    folder = cache / fingerprint(content)
    with writing(cache):
        cache.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            # The system may have cleared some of its files away.
            names = ["polyenc.json", *read_json(folder / "polyenc.json").get("files", ())]
            if not all((folder / name).exists() for name in names):
                remove(folder)
                command = polyenc_command(["export", f"--step={step}", f"--out={folder}", "--", str(run)])
                if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                    raise UserError(f"Cannot take the model of {checkpoint}. {done.stderr.strip()[-1000:]}")
    return folder


def _folder_of(model: str | Path, weights: bool) -> Path:
    folder = Path(model)
    if CHECKPOINT.is_at(folder):
        return _exported(folder)
    if RUN.is_at(folder):
        if not (folder / "model" / "polyenc.json").exists():
            raise UserError(
                f"The run {folder} has no model yet. Finish it, give a milestone as {folder}/checkpoints/step-N, or "
                f"take the newest checkpoint: polyenc export {folder} --out DIR"
            )
        return folder / "model"
    if folder.is_dir():
        return folder
    if isinstance(model, Path) or not could_be_hub_id(model):
        raise UserError(
            f"{model} {'is a file' if folder.exists() else 'does not exist'}. Give a model's folder, a run or a Hub id."
        )
    return download(model, weights)


def locate_model(model: str | Path, weights: bool = True) -> Path:
    """Its folder, checked. `weights` says whether more than its tokenizer will be loaded."""
    folder = _folder_of(model, weights)
    for part in ("", "tokenizer", "context", "candidate"):
        check_self_contained(folder / part, weights)
    return folder
