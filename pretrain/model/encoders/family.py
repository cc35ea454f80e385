"""What a row of `ENCODERS` knows. A `model`, `layer` or `config` here is Hugging Face's own, unless it is `Json`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from polyenc_core.arrays import Ints
from polyenc_core.storage import Json

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pretrain.model.packing import Packed


class Parts(NamedTuple):
    """The modules of a layer like BERT's, which each family names in its own way."""

    query_key_value: tuple[nn.Linear, nn.Linear, nn.Linear]
    attention_dropout: nn.Dropout
    # Each block ends in a linear layer, a dropout and a layer norm.
    attention_end: tuple[nn.Linear, nn.Dropout | None, nn.LayerNorm]
    expand: nn.Linear
    activation: Callable[[Tensor], Tensor]
    feed_forward_end: tuple[nn.Linear, nn.Dropout | None, nn.LayerNorm]


def beyond_full_attention(config: Json) -> str | None:
    """A key that asks for more than BERT's layer does, in which each token attends to all of its text alike."""
    if config.get("position_embedding_type") not in (None, "absolute"):
        return "position_embedding_type"
    keys = ("sliding_window", "local_attention", "rope_parameters", "is_decoder", "is_causal", "add_cross_attention")
    return next(filter(config.get, keys), None)


def layer_flops(
    config: Any, lengths: Ints, outputs: int, inner_key: str = "intermediate_size", gated: bool = False
) -> float:
    """Forward and backward through the layers' products, if the last layer gives only this many `outputs`."""
    width, tokens = config.hidden_size, lengths.sum()
    after_attention = width * width + (3 if gated else 2) * width * getattr(config, inner_key, 4 * width)
    per_layer = tokens * (3 * width * width + after_attention) + 2 * width * (lengths**2).sum()
    return 6.0 * float(config.num_hidden_layers * per_layer - (tokens - outputs) * after_attention)


@dataclass(frozen=True)
class Packing:
    embed: Callable[[Any, Packed], Tensor]  # A model and its texts, to [1, tokens, width].
    layers: Callable[[Any], Any]  # A model's ModuleList.
    layer: Callable[[Any, Any], Any]  # From one of those layers and the config, to its `PackedLayer`.
    finish: Callable[[Any, Tensor], Tensor] = lambda model, hidden: hidden  # What follows the last layer.
    ignored_key: Callable[[Json], str | None] = beyond_full_attention  # A config that has one is refused.


@dataclass(frozen=True)
class PretrainingHead:
    logits: Callable[[Any, Tensor], Tensor]  # From the pre-training model, and outputs as [positions, width].
    # From the config, for one position. The default is that of a dense layer and then the decoder.
    multiplications: Callable[[Any], int] = lambda config: config.hidden_size * (config.hidden_size + config.vocab_size)


@dataclass(frozen=True)
class Pretraining:
    model_class: str  # Its name in transformers.
    heads: dict[str, PretrainingHead]  # Each is named after the objective that it was made for.
    layers_by_size: Mapping[str, int] = field(default_factory=dict)  # Where a --size has other layers than BERT's.
    # If its positions are rotary, and so can grow: from its config, the keys that give it this rotary base.
    with_rope_base: Callable[[Json, float], Json] | None = None


@dataclass(frozen=True)
class Encoder:
    # Keys of its config.
    hidden_dropouts: tuple[str, ...]
    attention_dropouts: tuple[str, ...]
    packing: Packing | None = None  # Without it, texts are padded.
    pretraining: Pretraining | None = None  # Without it, pre-training is refused.
    reserved_positions: Callable[[Json], int] = lambda config: 0  # Position embeddings that no token can use.
    flops: Callable[[Any, Ints, int], float] = layer_flops
