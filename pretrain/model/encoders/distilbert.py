"""DistilBERT: BERT's layers under other names, without segments and without a dropout after attention."""

from functools import partial
from typing import Any

from pretrain.model.encoders.bert import packed_layer
from pretrain.model.encoders.family import Encoder, Packing, Parts, layer_flops


def _embed(model: Any, packed: Any) -> Any:
    return model.embeddings(input_ids=packed.tokens[None], position_ids=packed.positions[None])


def _parts(layer: Any) -> Parts:
    attention, feed_forward = layer.attention, layer.ffn
    return Parts(
        (attention.q_lin, attention.k_lin, attention.v_lin),
        attention.dropout,
        (attention.out_lin, None, layer.sa_layer_norm),
        feed_forward.lin1,
        feed_forward.activation,
        (feed_forward.lin2, feed_forward.dropout, layer.output_layer_norm),
    )


DISTILBERT = Encoder(
    hidden_dropouts=("dropout",),
    attention_dropouts=("attention_dropout",),
    packing=Packing(_embed, lambda model: model.transformer.layer, partial(packed_layer, parts=_parts)),
    flops=partial(layer_flops, inner_key="hidden_dim"),
)
