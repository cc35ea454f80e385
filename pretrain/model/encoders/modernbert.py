"""ModernBERT (Warner et al. 2024). It has no segments, and no head for next prediction."""

from typing import Any

import numpy as np

from polyenc_core.arrays import Ints
from polyenc_core.storage import Json
from pretrain.model.encoders.family import Encoder, Packing, Pretraining, PretrainingHead, layer_flops
from shards.tokenizer import TextTokenizer

# The gated width of the two released models, by their layers and width.
_RELEASED = {(22, 768): 1152, (28, 1024): 2624}


def new_modernbert_config(layers: int, width: int, tokenizer: TextTokenizer) -> Json:
    first, last = tokenizer.special_tokens.prefix[0], tokenizer.special_tokens.suffix[-1]
    return {
        # At 8/3 of the width, the three matrices of a gated block have as many weights as BERT's two.
        "intermediate_size": _RELEASED.get((layers, width), 16 * max(1, width // 6)),
        "cls_token_id": first,
        "bos_token_id": first,
        "sep_token_id": last,
        "eos_token_id": last,
        "classifier_pooling": "mean",
    }


def _with_rope_base(config: Json, base: float) -> Json:
    """Of the global layers. Those with a window see the same distances at any length."""
    rope = config["rope_parameters"]
    return {"rope_parameters": rope | {"full_attention": rope["full_attention"] | {"rope_theta": base}}}


def _layer(original: Any, config: Any) -> Any:
    from pretrain.model.encoders.modernbert_layer import ModernBertLayer

    return ModernBertLayer(original, config)


def _flops(config: Any, lengths: Ints, outputs: int) -> float:
    # The window cuts two triangles of this side from a text's square of queries and keys.
    side = np.maximum(lengths - 1 - config.sliding_window, 0)
    outside_windows = config.layer_types.count("sliding_attention") * (side * (side + 1)).sum()
    return layer_flops(config, lengths, outputs, gated=True) - 6.0 * float(2 * config.hidden_size * outside_windows)


_MLM = PretrainingHead(logits=lambda model, outputs: model.decoder(model.head(outputs)))
MODERNBERT = Encoder(
    hidden_dropouts=("embedding_dropout", "mlp_dropout"),
    attention_dropouts=("attention_dropout",),
    packing=Packing(
        embed=lambda model, packed: model.embeddings(input_ids=packed.tokens[None]),
        layers=lambda model: model.layers,
        layer=_layer,
        finish=lambda model, hidden: model.final_norm(hidden),
        ignored_key=lambda config: "is_causal" if config.get("is_causal") else None,
    ),
    pretraining=Pretraining(
        "ModernBertForMaskedLM", {"mlm": _MLM}, layers_by_size={"base": 22, "large": 28}, with_rope_base=_with_rope_base
    ),
    flops=_flops,
)
