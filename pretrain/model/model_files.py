"""What can be learnt from a Hugging Face model's folder without loading it."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError, first_line
from polyenc_core.fingerprints import content_fingerprint, fingerprint
from polyenc_core.storage import Json
from pretrain.model.encoders import encoder_for

# Where an encoder whose pooled outputs were trained says on how many tokens, as in sentence-transformers.
TEXT_LENGTH_FILE = "sentence_bert_config.json"
USUAL_LENGTH = 512
# What torch.compile and DistributedDataParallel put into the names of weights.
WRAPPER_PREFIX = r"^(?:module\.|_orig_mod\.)+"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".pkl", ".pickle", ".joblib", ".skops")
# A model's weights, in any of their formats, and the state of its trainer.
_USUAL_FILES = re.compile(
    r"(model\b.*\.safetensors|(pytorch|tf)_model\b.*|(training_args|optimizer|scheduler|scaler|rng_state).*)"
)


def read_json(path: Path, kind: type[Any] = dict) -> Any:
    """Empty if there is no such file."""
    if not path.is_file():
        return kind()
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Download or save the model again.") from None
    if not isinstance(content, kind):
        raise UserError(f"{path} is damaged: it holds no {kind.__name__}. Download or save the model again.")
    return content


def trained_length(folder: Path) -> int:
    """The most tokens that a text should have, special tokens included."""
    stated = read_json(folder / TEXT_LENGTH_FILE).get("max_seq_length")
    of_tokenizer = read_json(folder / "tokenizer_config.json").get("model_max_length") or USUAL_LENGTH
    return min(int(stated or min(of_tokenizer, USUAL_LENGTH)), usable_positions(read_json(folder / "config.json")))


def read_model_config(folder: Path, name: str) -> Json:
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UserError(
            f"{name} has no config.json that can be read. Give a Hugging Face model, or a pre-training run."
        ) from None
    if not any(folder.glob("*.safetensors")):
        raise UserError(
            f"{name} has no weights in safetensors, and polyenc opens no pickle. If you trust it, load it with "
            "transformers and call save_pretrained."
        )
    return config


def check_vocabulary(config: Json, tokens: int, name: str) -> None:
    if tokens > config.get("vocab_size", tokens):
        raise UserError(
            f"The tokenizer of {name} has {tokens:,} tokens, and its model only {config['vocab_size']:,} embeddings. "
            "If you added tokens, call model.resize_token_embeddings(len(tokenizer)), and save the model again."
        )


def read_encoder_config(folder: Path, name: str) -> Json:
    config = read_model_config(folder, name)
    if (
        config.get("is_encoder_decoder")
        or config.get("is_decoder")
        or any("CausalLM" in kind or "LMHead" in kind for kind in config.get("architectures") or [])
    ):
        raise UserError(f"{name} is a {config.get('model_type')} that writes text. Choose an encoder, such as a BERT.")
    return config


def unread_weight_files(folder: Path, modules: Collection[Path] = ()) -> list[str]:
    """Besides those of the model, of its `modules`' folders, and of whole models in subfolders, such as checkpoints."""

    def is_unread(path: Path) -> bool:
        if path.parent == folder or path.parent in modules:
            return not _USUAL_FILES.fullmatch(path.name)
        config = path.with_name("config.json")
        return not (path.parent.name == "openvino" or (config.is_file() and b'"model_type"' in config.read_bytes()))

    paths = (path for pattern in ("[!.]*", "[!.]*/*") for path in folder.glob(pattern))
    return sorted(
        str(path.relative_to(folder)) for path in paths if path.suffix in _WEIGHT_SUFFIXES and is_unread(path)
    )


def describe_weights(names: Collection[str]) -> list[str]:
    """One item for a list of a model's parts, or none.

    >>> describe_weights(["a.bias", "a.weight", "b.weight", "head.pkl"])
    ['its trained weights (a.bias, a.weight, b.weight and 1 more)']
    """
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return [f"its trained weights ({', '.join(list(names)[:3])}{more})"] if names else []


def model_fingerprint(folder: Path) -> str:
    return fingerprint([content_fingerprint(path) for path in sorted(folder.glob("*.safetensors"))])


def usable_positions(config: Json) -> int:
    return int(config.get("max_position_embeddings", 512) - encoder_for(config).reserved_positions(config))
