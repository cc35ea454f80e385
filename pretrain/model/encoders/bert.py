"""BERT."""

from typing import Any

from polyenc_core.storage import Json
from pretrain.model.encoders.family import Encoder, Packing, Parts, Pretraining, PretrainingHead

HEAD_WIDTH = 64


def embed(model: Any, packed: Any, first_position: int = 0) -> Any:
    segments = packed.segments if model.config.type_vocab_size > 1 else packed.segments.new_zeros(len(packed.tokens))
    positions = packed.positions + first_position if first_position else packed.positions
    return model.embeddings(input_ids=packed.tokens[None], token_type_ids=segments[None], position_ids=positions[None])


def _parts(layer: Any) -> Parts:
    attention, first, second = layer.attention.self, layer.attention.output, layer.output
    return Parts(
        (attention.query, attention.key, attention.value),
        attention.dropout,
        (first.dense, first.dropout, first.LayerNorm),
        layer.intermediate.dense,
        layer.intermediate.intermediate_act_fn,
        (second.dense, second.dropout, second.LayerNorm),
    )


def _config_for_size(layers: int, width: int) -> Json:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return {**sizes, "num_attention_heads": width // HEAD_WIDTH}


_HEADS = {
    "mlm": PretrainingHead(
        logits=lambda model, outputs: model.cls.predictions(outputs),
        multiplications=lambda config: config.hidden_size * (config.hidden_size + config.vocab_size),
    ),
    "next": PretrainingHead(
        logits=lambda model, outputs: model.cls.seq_relationship(model.bert.pooler(outputs[:, None])),
        multiplications=lambda config: config.hidden_size * (config.hidden_size + 2),
    ),
}
PACKING = Packing(embed, lambda model: model.encoder.layer, _parts)
BERT = Encoder(
    hidden_dropouts=("hidden_dropout_prob",),
    attention_dropouts=("attention_probs_dropout_prob",),
    packing=PACKING,
    pretraining=Pretraining("BertForPreTraining", _config_for_size, _HEADS),
)
