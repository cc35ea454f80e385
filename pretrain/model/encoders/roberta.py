"""RoBERTa and XLM-R: BERT's layers, with positions that start after the padding token's id."""

from dataclasses import replace

from pretrain.model.encoders.bert import BERT, PACKING, embed
from pretrain.model.encoders.family import Pretraining, PretrainingHead

_MLM = PretrainingHead(logits=lambda model, outputs: model.lm_head(outputs))
ROBERTA = replace(
    BERT,
    packing=replace(PACKING, embed=lambda model, packed: embed(model, packed, model.config.pad_token_id + 1)),
    pretraining=Pretraining("RobertaForMaskedLM", {"mlm": _MLM}),
    reserved_positions=lambda config: config.get("pad_token_id", 1) + 1,
)
XLM_ROBERTA = replace(ROBERTA, pretraining=Pretraining("XLMRobertaForMaskedLM", {"mlm": _MLM}))
