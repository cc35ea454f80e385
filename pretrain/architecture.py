"""The model config that the keys ask for, as config.json would hold it. Nothing here imports torch."""

from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.config import SIZES, PretrainConfig, Size
from pretrain.model.encoders import DEFAULT_MODEL, NEW_CONFIGS, pretraining_for
from pretrain.model.model_files import usable_positions
from shards.shard_set import ShardSet

# They describe a model from scratch. With --init they can only be checked.
ARCHITECTURE_KEYS = ("encoder", "size", "layers", "width", "heads", "positions", "embedding_std")
HEAD_WIDTH, _MIN_POSITIONS = 64, 512


def _layers_and_width(model: Json, size: Size) -> tuple[int, int]:
    layers, width = SIZES[size]
    return pretraining_for(model).layers_by_size.get(size, layers), width


def new_model_config(config: PretrainConfig, sets: list[ShardSet]) -> Json:
    model: Json = {"model_type": config.encoder} if config.encoder else DEFAULT_MODEL
    layers, width = _layers_and_width(model, config.size or "base")
    layers, width = config.layers or layers, config.width or width
    heads, longest = config.heads or max(1, width // HEAD_WIDTH), max(shard_set.max_tokens for shard_set in sets)
    # Rotary positions need an even width, and flash attention a multiple of 8.
    if width % (8 * heads):
        raise UserError(
            f"--width {width} does not divide into {heads} heads whose width is a multiple of 8. "
            "Change --width or --heads."
        )
    if config.positions and config.positions < longest:
        raise UserError(
            f"The shards hold pairs of {longest} tokens, more than --positions {config.positions}. Raise it."
        )
    tokenizer = sets[0].tokenizer
    return {
        **model,
        "vocab_size": tokenizer.size,
        "pad_token_id": tokenizer.pad_id,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "max_position_embeddings": config.positions or max(_MIN_POSITIONS, longest),
        **NEW_CONFIGS[model["model_type"]](layers, width, tokenizer),
    }


def check_architecture(config: PretrainConfig, model: Json) -> None:
    """Refuse a key that was given, and contradicts `model`, the config of --init."""
    actual = {
        "encoder": (DEFAULT_MODEL | model)["model_type"],
        "layers": model.get("num_hidden_layers"),
        "width": model.get("hidden_size"),
        "heads": model.get("num_attention_heads"),
        "positions": usable_positions(model),
    }
    for key, value in actual.items():
        if key in config.model_fields_set and (asked := getattr(config, key)) not in (None, value):
            raise UserError(f"--init {config.init} has {key} {value}, not {asked}. Leave out --{key}.")
    if config.embedding_std:
        raise UserError(f"--init {config.init} has trained embeddings already. Leave out embedding_std.")
    if config.size and _layers_and_width(model, config.size) != (actual["layers"], actual["width"]):
        raise UserError(f"--init {config.init} is not of --size {config.size}. Leave out --size.")
