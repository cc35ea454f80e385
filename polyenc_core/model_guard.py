"""Checking a stranger's model. Even with remote code off, transformers lets its JSON name code and other files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError
from polyenc_core.storage import is_plain_name

# For each file, its keys and what transformers would do for them.
_ABOUT_TOKENS = {
    "config.json": {"configuration_files": "read another file"},
    "tokenizer_config.json": dict.fromkeys(
        ("fast_tokenizer_files", "gguf_file", "vocab", "merges"), "read another file"
    ),
}
_ABOUT_WEIGHTS = {
    "config.json": {
        "transformers_weights": "take the weights from another file, which may be a pickle",
        **dict.fromkeys(
            ("attn_implementation", "experts_implementation", "quantization_config"), "download a kernel and run it"
        ),
    }
}
_HARMLESS = (None, "eager", "sdpa")


def _entries(path: Path) -> list[tuple[str, Any]]:
    """The keys and values at any depth. A file that cannot be read is left for its loader to explain."""
    entries: list[tuple[str, Any]] = []

    def noted(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries.extend(pairs)
        return dict(pairs)

    with suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            json.loads(path.read_bytes(), object_pairs_hook=noted)
    return entries


def _check_keys(folder: Path, refused: dict[str, dict[str, str]]) -> None:
    for name, effects in refused.items():
        for key, value in _entries(folder / name):
            if key in effects and value not in _HARMLESS:
                raise UserError(
                    f"{folder / name} sets {key}, for which transformers may {effects[key]}. "
                    "Remove that key, or choose another model."
                )


def check_self_contained(folder: Path, weights: bool) -> None:
    """Refuse a folder that would have anything loaded but its vocabulary and, with `weights`, its safetensors."""
    _check_keys(folder, _ABOUT_TOKENS)
    if not weights:
        return
    _check_keys(folder, _ABOUT_WEIGHTS)
    index, adapter = folder / "model.safetensors.index.json", folder / "adapter_config.json"
    maps = (value for key, value in _entries(index) if key == "weight_map" and isinstance(value, dict))
    if not all(is_plain_name(name) and name.endswith(".safetensors") for files in maps for name in files.values()):
        raise UserError(f"{index} names weights that are no safetensors beside it. Choose another model.")
    if adapter.exists():
        raise UserError(f"{adapter} adds an adapter, which may be a pickle. Merge it into the model, or remove it.")
