"""The model config that the keys ask for, as config.json would hold it. Nothing here imports torch."""

from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.config import SIZES, PretrainConfig, Size, longest_pair
from pretrain.model.encoders import DEFAULT_MODEL, NEW_CONFIGS, pretraining_for
from pretrain.model.model_files import usable_positions
from shards.shard_set import ShardSet

# They describe a model from scratch. With --init they can only be checked.
ARCHITECTURE_KEYS = ("encoder", "size", "layers", "width", "heads", "embedding_std")
HEAD_WIDTH, _MIN_POSITIONS = 64, 512


def _layers_and_width(model: Json, size: Size) -> tuple[int, int]:
    layers, width = SIZES[size]
    return pretraining_for(model).layers_by_size.get(size, layers), width


def new_model_config(config: PretrainConfig, sets: list[ShardSet]) -> Json:
    model: Json = {"model_type": config.encoder} if config.encoder else DEFAULT_MODEL
    layers, width = _layers_and_width(model, config.size or "base")
    layers, width = config.layers or layers, config.width or width
    heads, longest = config.heads or max(1, width // HEAD_WIDTH), longest_pair(sets)
    # Rotary positions need an even width, and flash attention a multiple of 8.
    if width % (8 * heads):
        raise UserError(
            f"--width {width} does not divide into {heads} heads whose width is a multiple of 8. "
            "Change --width or --heads."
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


def check_context(config: PretrainConfig, model: Json, longest: int, name: str) -> None:
    """Refuse `positions`, `rope_base` and pairs of `longest` tokens, unless the `model` has or can take them."""
    positions, is_rotary = usable_positions(model), pretraining_for(model).with_rope_base is not None
    if not is_rotary and config.rope_base:
        raise UserError(f"The positions of {name} are learnt, and have no rotary base. Leave out rope_base.")
    if not is_rotary and longest > positions:
        raise UserError(
            f"The shards hold pairs of {longest} tokens, and {name} has {positions} positions. Learnt positions cannot "
            f"grow, as ModernBERT's rotary ones can. Shard with --max-tokens {positions}, or start a new model with "
            f"--positions {longest}."
        )
    if config.positions and config.positions < longest:
        raise UserError(
            f"The shards hold pairs of {longest} tokens, more than --positions {config.positions}. Raise it."
        )
    if config.positions and (config.positions < positions or (config.positions > positions and not is_rotary)):
        raise UserError(
            f"{name} has positions {positions}, not {config.positions}. Only rotary ones can change, and only grow. "
            "Leave out --positions."
        )


def grown(config: PretrainConfig, model: Json, longest: int) -> Json:
    """The keys of a model's whole config that change for these settings and pairs."""
    if (with_base := pretraining_for(model).with_rope_base) is None:
        return {}
    positions = config.positions or max(longest, usable_positions(model))
    return {"max_position_embeddings": positions} | (with_base(model, config.rope_base) if config.rope_base else {})


def check_architecture(config: PretrainConfig, model: Json) -> None:
    """Refuse a key that was given, and contradicts `model`, the config of --init."""
    actual = {
        "encoder": (DEFAULT_MODEL | model)["model_type"],
        "layers": model.get("num_hidden_layers"),
        "width": model.get("hidden_size"),
        "heads": model.get("num_attention_heads"),
    }
    for key, value in actual.items():
        if key in config.model_fields_set and (asked := getattr(config, key)) not in (None, value):
            raise UserError(f"--init {config.init} has {key} {value}, not {asked}. Leave out --{key}.")
    if config.embedding_std:
        raise UserError(f"--init {config.init} has trained embeddings already. Leave out embedding_std.")
    if config.size and _layers_and_width(model, config.size) != (actual["layers"], actual["width"]):
        raise UserError(f"--init {config.init} is not of --size {config.size}. Leave out --size.")
