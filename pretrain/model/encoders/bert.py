"""BERT."""

from collections.abc import Callable
from typing import Any

from polyenc_core.storage import Json
from pretrain.model.encoders.family import Encoder, Packing, Parts, Pretraining, PretrainingHead
from shards.tokenizer import TextTokenizer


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


def packed_layer(original: Any, config: Any, parts: Callable[[Any], Parts] = _parts) -> Any:
    from pretrain.model.encoders.bert_layer import BertLayer

    return BertLayer(original, config, parts)


def new_bert_config(layers: int, width: int, tokenizer: TextTokenizer) -> Json:
    return {"intermediate_size": 4 * width}


_HEADS = {
    "mlm": PretrainingHead(logits=lambda model, outputs: model.cls.predictions(outputs)),
    "next": PretrainingHead(
        logits=lambda model, outputs: model.cls.seq_relationship(model.bert.pooler(outputs[:, None])),
        multiplications=lambda config: config.hidden_size * (config.hidden_size + 2),
    ),
}
PACKING = Packing(embed, lambda model: model.encoder.layer, packed_layer)
BERT = Encoder(
    hidden_dropouts=("hidden_dropout_prob",),
    attention_dropouts=("attention_probs_dropout_prob",),
    packing=PACKING,
    pretraining=Pretraining("BertForPreTraining", _HEADS),
)
