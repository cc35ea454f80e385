"""What can be learnt from a Hugging Face model's folder without loading it."""

import json
from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.storage import Json, fingerprint
from pretrain.model.encoders import encoder_for
from shards.text.inputs import content_fingerprint

# Where an encoder whose pooled outputs were trained says on how many tokens, as in sentence-transformers.
TEXT_LENGTH_FILE = "sentence_bert_config.json"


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


def model_fingerprint(folder: Path) -> str:
    return fingerprint([content_fingerprint(path) for path in sorted(folder.glob("*.safetensors"))])


def usable_positions(config: Json) -> int:
    return int(config.get("max_position_embeddings", 512) - encoder_for(config).reserved_positions(config))
