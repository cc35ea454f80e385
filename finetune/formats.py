"""The stored folders that this package writes, and the checks that they share."""

import math
from pathlib import Path

from polyenc_core.console import log
from polyenc_core.errors import UserError, reading
from polyenc_core.settings import refuse_changes
from polyenc_core.storage import FolderKind, Json
from polyenc_core.written_files import parse_record, unchanged

# Version 1 would rank without the prompts, modules and unit vectors that a `design` can now hold.
# Version 2 would tokenize a candidate as it does a context, and drop a head's `extras`.
RANKER = FolderKind("polyenc-ranker", "polyenc.json", "fine-tuned model", version=3)
# Version 2 may have a vector for each token, or stored questions. Version 3 gives each text's answer and ids.
INDEX = FolderKind("polyenc-index", "index.json", "candidate index", version=3)
# It holds a `design` too, so its version rises whenever that of a fine-tuned model does.
ONNX = FolderKind("polyenc-onnx", "polyenc.json", "model in ONNX", version=2)
SENTENCE_TRANSFORMERS = FolderKind("polyenc-sentence-transformers", "polyenc.json", "model for sentence-transformers")
# In a run: the validation scores from just before the held-out rows were trained on.
HELD_OUT_SCORES = "valid-scores.npz"


def damaged_model(folder: Path, cause: str) -> UserError:
    return UserError(f"The model {folder} is damaged: {cause}. Copy it again, or export it again from its run.")


def checksum_mismatch(folder: Path, description: Json, thorough: bool = True) -> str | None:
    """In words, the first file that does not fit the description's `checksums`. Unless `thorough`, sizes decide."""
    stated = description.get("checksums")
    record = parse_record(stated, -math.inf if thorough else math.inf)
    if not stated or len(record) < len(stated if isinstance(stated, dict) else [stated]):
        return "its checksums cannot be read"
    with reading(folder):
        changed = sorted(record.keys() - unchanged(folder, record))
    return f"{changed[0]} is missing or does not match its checksum" if changed else None


def is_finished(out: Path, kind: FolderKind, overwrite: bool, wanted: Json, other: str) -> bool:
    """Whether `out` has the `wanted` keys in its description. If it holds something `other`, it is refused."""
    if overwrite or not kind.is_at(out):
        return False
    stored = kind.read(out)
    refuse_changes(out, [f"it holds {other}"] * any(stored.get(key) != value for key, value in wanted.items()))
    log(f"{out} is already finished.")
    return True


def has_seen_held_out(model: Json) -> bool:
    """From a model's polyenc.json."""
    first = model.get("settings", {}).get("all_rows_from")
    return first is not None and model["step"] > first
