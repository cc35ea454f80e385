"""RoBERTa and XLM-R: BERT's layers, with positions that start after the padding token's id."""

from dataclasses import replace

from pretrain.model.encoders.bert import BERT, embed, parts
from pretrain.model.encoders.family import Packing

ROBERTA = replace(
    BERT,
    packing=Packing(
        lambda model, packed: embed(model, packed, first_position=model.config.pad_token_id + 1),
        lambda model: model.encoder.layer,
        parts,
    ),
    pretraining=None,
    reserved_positions=lambda config: config.get("pad_token_id", 1) + 1,
)
