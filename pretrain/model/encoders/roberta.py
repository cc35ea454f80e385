"""RoBERTa and XLM-R: BERT's layers, with positions that start after the padding token's id."""

from dataclasses import replace

from pretrain.model.encoders.bert import BERT, PACKING, embed

ROBERTA = replace(
    BERT,
    packing=replace(PACKING, embed=lambda model, packed: embed(model, packed, model.config.pad_token_id + 1)),
    pretraining=None,
    reserved_positions=lambda config: config.get("pad_token_id", 1) + 1,
)
