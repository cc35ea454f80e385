"""What transformers would drop from a starting folder, and the trained model needs to load as its start did."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from polyenc_core.storage import write_json
from pretrain.model.model_files import TEXT_LENGTH_FILE

_START_CONFIG = "start_config.json"
# transformers 4 ignores `rope_parameters`, and would run a ModernBERT with its default bases.
_ROPE_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
# Tokenizers that do not read tokenizer.json are built from these.
_VOCABULARY_FILES = (
    "vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "sentencepiece.bpe.model",
    "sentencepiece.model", "spiece.model", "spm.model", "tokenizer.model",
)  # fmt: skip
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def _copy(source: Path, names: Iterable[str], folder: Path) -> None:
    # The Hub's cache links a model's files into one folder. A link that leads elsewhere must not get published.
    home = (source / "config.json").resolve().parent
    for name in names:
        if (source / name).is_file() and (source / name).resolve().is_relative_to(home):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def module_folders(folder: Path) -> list[Path]:
    """Of a sentence-transformers model: its pooling, and what follows. Other models have none."""
    return sorted(folder.glob("[0-9]_*/")) if any(folder.glob("[0-9]_*Pooling/config.json")) else []


def copy_sentence_files(source: Path, folder: Path) -> None:
    """An encoder's limit on a text's tokens, and any pooling, modules and prompts."""
    names = [f"{module.name}/{name}" for module in module_folders(source) for name in _MODULE_FILES]
    _copy(
        source, [TEXT_LENGTH_FILE, *names, *["modules.json", "config_sentence_transformers.json"] * bool(names)], folder
    )


def keep_start_files(start: Path, model_config: Path) -> None:
    """In a run's `model_config` folder, since the start may be gone when the run is exported."""
    _copy(start, _VOCABULARY_FILES, model_config)
    keys = json.loads((start / "config.json").read_bytes())
    # `_name_or_path` names a folder of the user's, and the weights leave in fp32.
    write_json(
        model_config / _START_CONFIG, {key: keys[key] for key in keys if key[:1] != "_" and key != "torch_dtype"}
    )


def restore_start_files(model_config: Path, folder: Path) -> None:
    """`folder` holds a saved model, whose own keys prevail."""
    _copy(model_config, _VOCABULARY_FILES, folder)
    start_file, saved = model_config / _START_CONFIG, json.loads((folder / "config.json").read_bytes())
    start = json.loads(start_file.read_bytes()) if start_file.exists() else {}
    rope = saved.get("rope_parameters") or {}
    bases = {key: rope[kind]["rope_theta"] for kind, key in _ROPE_KEYS.items() if kind in rope}
    write_json(folder / "config.json", start | saved | bases)
