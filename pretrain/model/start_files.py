"""What transformers would drop from a starting folder, and older releases of it need to load the trained model."""

import json
import shutil
from pathlib import Path

from polyenc_core.storage import write_json

_START_CONFIG = "start_config.json"
# transformers 4 ignores `rope_parameters`, and would run a ModernBERT with its default bases.
_ROPE_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
# Tokenizers that do not read tokenizer.json are built from these.
_VOCABULARY_FILES = (
    "vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "sentencepiece.bpe.model",
    "sentencepiece.model", "spiece.model", "spm.model", "tokenizer.model",
)  # fmt: skip


def _copy_vocabulary(source: Path, folder: Path) -> None:
    # The Hub's cache links a model's files into one folder. A link that leads elsewhere must not get published.
    home = (source / "config.json").resolve().parent
    for path in (source / name for name in _VOCABULARY_FILES):
        if path.is_file() and path.resolve().parent == home:
            shutil.copyfile(path, folder / path.name)


def keep_start_files(start: Path, model_config: Path) -> None:
    """In a run's `model_config` folder, since the start may be gone when the run is exported."""
    _copy_vocabulary(start, model_config)
    keys = json.loads((start / "config.json").read_bytes())
    # `_name_or_path` names a folder of the user's, and the weights leave in fp32.
    write_json(
        model_config / _START_CONFIG, {key: keys[key] for key in keys if key[:1] != "_" and key != "torch_dtype"}
    )


def restore_start_files(model_config: Path, folder: Path) -> None:
    """`folder` holds a saved model, whose own keys prevail."""
    _copy_vocabulary(model_config, folder)
    start_file, saved = model_config / _START_CONFIG, json.loads((folder / "config.json").read_bytes())
    start = json.loads(start_file.read_bytes()) if start_file.exists() else {}
    rope = saved.get("rope_parameters") or {}
    bases = {key: rope[kind]["rope_theta"] for kind, key in _ROPE_KEYS.items() if kind in rope}
    write_json(folder / "config.json", start | saved | bases)
