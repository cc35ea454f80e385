"""Fetching from the Hugging Face Hub."""

import re
from pathlib import Path

from polyenc_core.errors import UserError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["*.json", "vocab.txt", "merges.txt", "*.model"]


def could_be_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not Path(model.partition("/")[0]).exists()


def _has_weights(folder: Path) -> bool:
    """A sentence-transformers model keeps those of its further modules in folders of their own."""
    modules = [*folder.glob("[0-9]*_Dense"), *folder.glob("[0-9]*_LayerNorm")]
    return all(any(part.glob("*.safetensors")) for part in (folder, *modules))


def download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = _SMALL_FILES + (["model*.safetensors", "[0-9]*_*/model.safetensors"] if weights else [])
    ignored = ["onnx/*", "openvino/*", "coreml/*"]
    try:
        # The cached copy comes first: compute nodes are often offline, and a run must not see its model change.
        cached = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=ignored, local_files_only=True))
        if (cached / "config.json").exists() and (not weights or _has_weights(cached)):
            return cached
    except Exception:
        pass
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # The Hub's client has many kinds, its HTTP library's among them.
        raise UserError(
            f"{model} is no folder here, and could not be fetched from the Hugging Face Hub ({first_line(error)}). "
            "Check the name, or download the model where there is a network and give its folder."
        ) from None
