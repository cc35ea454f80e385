"""From a model's folder to an export's."""

from pathlib import Path

from finetune.export import FORMATS
from finetune.formats import ONNX, RANKER
from finetune.sources.fine_tuned import load_model
from polyenc_core.console import log
from polyenc_core.errors import UserError
from polyenc_core.settings import refuse_changes
from polyenc_core.storage import Json, check_target, fingerprint, staged
from pretrain.formats import ENCODER
from pretrain.model_card import base_model

# These describe a folder's own files. Every other key goes into the export.
_FOLDER_KEYS = ("format", "format_version", "files", "checksums")


def _origin(folder: Path, name: str) -> Json:
    for kind in (RANKER, ENCODER):
        if kind.is_at(folder):
            return {key: value for key, value in kind.read(folder).items() if key not in _FOLDER_KEYS}
    return {"base_model": base_model(name)}


def convert(folder: Path, name: str, to: str, out: Path, overwrite: bool) -> None:
    """`name` is what the user called the model in `folder`, and `to` is a row of `FORMATS`."""
    target = FORMATS[to]
    if ONNX.is_at(folder):
        raise UserError(f"{name} is in ONNX already. Export the model that it was made from.")
    check_target(out, target.kind)
    stored, origin = load_model(folder, "cpu", "fp32", cpu_kernels=False), _origin(folder, name)
    source = fingerprint([stored.fingerprint, stored.model.config.to_json(), origin])
    if target.kind.is_at(out) and not overwrite:
        before = target.kind.read(out)
        changes = [f"--to: was {before.get('to')}, is now {to}"] if before.get("to") != to else []
        refuse_changes(
            out, changes + ([f"it holds another model than {name}"] if before.get("source") != source else [])
        )
        log(f"{out} is already finished.")
        return
    with staged(out, target.kind) as aside:
        target.kind.seal(aside, {**origin, **target.write(stored, origin, aside), "to": to, "source": source})
    log(f"Wrote {name} to {out}, as {to}.")
