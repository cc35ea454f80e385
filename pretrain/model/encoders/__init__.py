"""The families of encoders. Planning reads the table without torch, so a row imports its layer only to use it."""

from dataclasses import replace

from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.model.encoders.bert import BERT, new_bert_config
from pretrain.model.encoders.distilbert import DISTILBERT
from pretrain.model.encoders.family import Encoder, Pretraining
from pretrain.model.encoders.modernbert import MODERNBERT, new_modernbert_config
from pretrain.model.encoders.roberta import ROBERTA, XLM_ROBERTA

# Any architecture without a row runs padded, through Hugging Face's forward pass.
PADDED = Encoder(
    hidden_dropouts=("hidden_dropout_prob", "dropout", "embedding_dropout", "mlp_dropout"),
    attention_dropouts=("attention_probs_dropout_prob", "attention_dropout"),
)
# By the model_type in config.json.
ENCODERS = {
    "bert": BERT,
    "modernbert": MODERNBERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "distilbert": DISTILBERT,
    "camembert": replace(ROBERTA, packing=None, pretraining=None),
    "mpnet": replace(ROBERTA, packing=None, pretraining=None),
}
# Those that --encoder starts from scratch: the family's keys of config.json, from layers, width and tokenizer.
NEW_CONFIGS = {"bert": new_bert_config, "modernbert": new_modernbert_config}
# The oldest BERTs name no model_type.
DEFAULT_MODEL: Json = {"model_type": "bert"}


def encoder_for(config: Json) -> Encoder:
    model_type = (DEFAULT_MODEL | config)["model_type"]
    encoder = ENCODERS.get(model_type, PADDED)
    if encoder.packing and (key := encoder.packing.ignored_key(config)):
        raise UserError(
            f"This {model_type} model has {key}={config[key]} in its config.json, which its packed layers would "
            "ignore. Choose another model, or remove that key if the model was trained without it."
        )
    return encoder


def pretraining_for(config: Json) -> Pretraining:
    if pretraining := encoder_for(config).pretraining:
        return pretraining
    supported = ", ".join(name for name, encoder in ENCODERS.items() if encoder.pretraining)
    raise UserError(
        f"--init has the model_type {config['model_type']}, and pre-training continues only from: {supported}. "
        "`finetune` takes others."
    )
