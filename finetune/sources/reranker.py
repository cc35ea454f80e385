"""The head of a Hugging Face reranker: a ...ForSequenceClassification with one output."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from finetune.model.heads.head import Classifier, Reduction
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.model.model_files import WRAPPER_PREFIX

if TYPE_CHECKING:
    from torch import Tensor


class _Layers(NamedTuple):
    """The modules of a ...ForSequenceClassification."""

    dense: str
    output: str
    activation: str
    # The key of config.json that may name another activation.
    activation_key: str = ""
    norm: str = ""


_ROBERTA = _Layers("classifier.dense", "classifier.out_proj", "tanh")
# By the model_type in config.json.
_RERANKERS = {
    "bert": _Layers("bert.pooler.dense", "classifier", "tanh"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), _ROBERTA),
    "electra": _ROBERTA._replace(activation="gelu"),
    "distilbert": _Layers("pre_classifier", "classifier", "relu"),
    "deberta-v2": _Layers("pooler.dense", "classifier", "gelu", "pooler_hidden_act"),
    "modernbert": _Layers("head.dense", "classifier", "gelu", "classifier_activation", "head.norm"),
}


def is_classifier(model: Json) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in model.get("architectures") or [])


def reranker_head(model: Json) -> Classifier | None:
    """The head of a classifier with one output, if it is of a known kind."""
    layers = _RERANKERS.get(model.get("model_type", "bert"))
    if not is_classifier(model) or layers is None or (len(model.get("id2label") or []) or model.get("num_labels")) != 1:
        return None
    activation = model.get(layers.activation_key, layers.activation)
    if activation not in ("tanh", "relu", "gelu"):
        return None
    return Classifier(activation, model.get("norm_eps", 1e-5) if layers.norm else None)


def reranker_reduction(model: Json) -> Reduction:
    return "mean" if model.get("classifier_pooling") == "mean" else "first"


def reranker_modules(model: Json) -> dict[str, str]:
    """The head's modules, by the start of their weights' names in a cross-encoder."""
    layers = _RERANKERS[model.get("model_type", "bert")]
    return {"dense_": layers.dense, "": layers.output, **({"norm_": layers.norm} if layers.norm else {})}


def reranker_weights(folder: Path, model: Json) -> dict[str, Tensor]:
    """The head's weights, by their names in a cross-encoder."""
    import torch
    from safetensors import safe_open

    modules = reranker_modules(model)
    names = {f"{theirs}.{kind}": ours + kind for ours, theirs in modules.items() for kind in ("weight", "bias")}
    weights: dict[str, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            stored = {re.sub(WRAPPER_PREFIX, "", name): name for name in file.keys()}  # noqa: SIM118
            weights |= {names[name]: file.get_tensor(stored[name]).float() for name in names.keys() & stored.keys()}
    for ours, theirs in modules.items():
        if f"{ours}weight" not in weights:
            raise UserError(f"The reranker in {folder} lacks {theirs}.weight of its head. Download or save it again.")
        weights.setdefault(f"{ours}bias", torch.zeros(len(weights[f"{ours}weight"])))
    return {**weights, "weight": weights["weight"].squeeze(0)}
