"""Exporting checkpoints, and converting rankers. The command reads this table, so it does not import torch."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from finetune.formats import ONNX, SENTENCE_TRANSFORMERS, is_finished
from finetune.sources import load_model, open_source
from polyenc_core.console import log
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from polyenc_core.storage import FolderKind, check_target, staged


@dataclass(frozen=True)
class Format:
    kind: FolderKind
    # A function in this package. From a model, its provenance and an empty folder, it fills the folder, checks it, and
    # gives keys for its description.
    writer: str
    # The extra that it needs, and the libraries of that.
    needs: tuple[str, ...]


_ONNX_EXTRA = ("onnx", "onnxruntime", "onnxscript")
FORMATS = {
    "onnx": Format(ONNX, "onnx:write_onnx", _ONNX_EXTRA),
    "onnx-int8": Format(ONNX, "onnx:write_int8", _ONNX_EXTRA),
    "sentence-transformers": Format(
        SENTENCE_TRANSFORMERS, "sentence_folder:write_modules", ("sentence-transformers", "sentence_transformers")
    ),
}
# These describe a folder's own files. Every other key goes into the export.
_FOLDER_KEYS = ("format", "format_version", "files", "checksums")


def convert(folder: Path, name: str, to: str, out: Path, overwrite: bool) -> None:
    """`name` is what the user called the model in `folder`, and `to` is a row of `FORMATS`."""
    from pretrain.model_card import base_model

    target = FORMATS[to]
    write = pkgutil.resolve_name(f"{__name__}.{target.writer}")
    if ONNX.is_at(folder):
        raise UserError(f"{name} is in ONNX already. Export the model that it was made from.")
    check_target(out, target.kind)
    stored, description = load_model(folder, "cpu", "fp32", cpu_kernels=False), open_source(folder).description
    kept = {key: value for key, value in description.items() if key not in _FOLDER_KEYS}
    origin = kept or {"base_model": base_model(name)}
    wanted = {"to": to, "source": fingerprint([stored.fingerprint, stored.model.config.to_json(), origin])}
    before = target.kind.read(out).get("to") if target.kind.is_at(out) else to
    other = f"another model than {name}" if before == to else f"an export made with --to {before}"
    if is_finished(out, target.kind, overwrite, wanted, other):
        return
    with staged(out, target.kind) as tmp_folder:
        target.kind.seal(tmp_folder, {**origin, **write(stored, origin, tmp_folder), **wanted})
    log(f"Wrote {name} to {out}, as {to}.")
