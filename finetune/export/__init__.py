"""A ranking model in a format for other software. The command reads this table, so it does not import torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.formats import ONNX, SENTENCE_TRANSFORMERS
from polyenc_core.errors import UserError
from polyenc_core.storage import FolderKind, Json

if TYPE_CHECKING:
    from finetune.sources.fine_tuned import StoredModel


@dataclass(frozen=True)
class Format:
    kind: FolderKind
    # From a model, its provenance and an empty folder: fills the folder, checks it, and gives keys for its description.
    write: Callable[[StoredModel, Json, Path], Json]
    extra: str
    libraries: tuple[str, ...]

    def check_installed(self, name: str) -> None:
        if not all(map(importlib.util.find_spec, self.libraries)):
            raise UserError(f"--to {name} needs a library that is not installed: pip install 'polyenc[{self.extra}]'")


def _write_onnx(stored: StoredModel, origin: Json, folder: Path, int8: bool = False) -> Json:
    from finetune.export.onnx_folder import write_onnx

    return write_onnx(stored, origin, folder, int8)


def _write_sentence_transformers(stored: StoredModel, origin: Json, folder: Path) -> Json:
    from finetune.export.sentence_folder import write_sentence_transformers

    return write_sentence_transformers(stored, origin, folder)


_ONNX_LIBRARIES = ("onnxruntime", "onnxscript")
FORMATS = {
    "onnx": Format(ONNX, _write_onnx, "onnx", _ONNX_LIBRARIES),
    "onnx-int8": Format(ONNX, partial(_write_onnx, int8=True), "onnx", _ONNX_LIBRARIES),
    "sentence-transformers": Format(
        SENTENCE_TRANSFORMERS, _write_sentence_transformers, "sentence-transformers", ("sentence_transformers",)
    ),
}
