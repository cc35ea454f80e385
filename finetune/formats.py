"""The stored folders that this package writes."""

from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.storage import FolderKind

# Version 1 would rank without the prompts, modules and unit vectors that a `design` can now hold.
RANKER = FolderKind("polyenc-ranker", "polyenc.json", "fine-tuned model", version=2)
# Version 2 may have a vector for each token, or a sheet's questions. Version 3 gives each text's answer and ids.
INDEX = FolderKind("polyenc-index", "index.json", "candidate index", version=3)
# It holds a `design` too, so its version rises whenever that of a fine-tuned model does.
ONNX = FolderKind("polyenc-onnx", "polyenc.json", "model in ONNX")
SENTENCE_TRANSFORMERS = FolderKind("polyenc-sentence-transformers", "polyenc.json", "model for sentence-transformers")


def ranker_kind(folder: Path) -> FolderKind:
    """Both kinds describe their model with the same keys."""
    if SENTENCE_TRANSFORMERS.is_at(folder):
        raise UserError(f"{folder} is an export for sentence-transformers. Give the model that it was made from.")
    return ONNX if ONNX.is_at(folder) else RANKER
