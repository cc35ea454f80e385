"""A Hugging Face reranker: a ...ForSequenceClassification with one output."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune.model.head_config import AnswerConfig, HeadConfig
from finetune.model.heads.head import Classifier
from finetune.model.prompts import Prompts
from finetune.model.texts import TextFormat
from finetune.sources.hugging_face import HuggingFace
from finetune.sources.sentence_transformer import stored_prompts
from finetune.sources.source import TrainedParts
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.model.model_files import WRAPPER_PREFIX, read_json, trained_length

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


def _classifier(model: Json) -> Classifier | None:
    """The head of a classifier with one output, if it is of a known kind."""
    layers = _RERANKERS.get(model.get("model_type", "bert"))
    classifies = any(name.endswith("ForSequenceClassification") for name in model.get("architectures") or [])
    if not classifies or layers is None or (len(model.get("id2label") or []) or model.get("num_labels")) != 1:
        return None
    activation = model.get(layers.activation_key, layers.activation)
    if activation not in ("tanh", "relu", "gelu"):
        return None
    return Classifier(activation, model.get("norm_eps", 1e-5) if layers.norm else None)


class Reranker(HuggingFace):
    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder, name)
        self.answers, layers = AnswerConfig(), _RERANKERS[self.encoder.get("model_type", "bert")]
        # The head's modules, by the start of their weights' names in a cross-encoder.
        self._modules = {"dense_": layers.dense, "": layers.output, **({"norm_": layers.norm} if layers.norm else {})}

    @staticmethod
    def recognises(folder: Path) -> bool:
        return _classifier(read_json(folder / "config.json")) is not None

    def read_parts(self) -> TrainedParts:
        return replace(
            super().read_parts(),
            reduction="mean" if self.encoder.get("classifier_pooling") == "mean" else "first",
            prompts=(stored_prompts(self.folder)[0], ""),  # It has one, before the pair.
            classifier=_classifier(self.encoder),
        )

    def arch(self, asked: Json) -> str | None:
        return "cross" if asked.get("keep_head", True) else None

    def head_config(self, prompts: Prompts) -> HeadConfig:
        special = self.tokenizer.special_tokens
        taken = special.pair_specials + len(prompts.context_tokens) + len(prompts.candidate_tokens)
        room = max(2, trained_length(self.folder) - taken)
        text_format = TextFormat(special, room, room, prompts=prompts, max_pair_tokens=room)
        return HeadConfig.untrained("cross", str(self.parts.reduction), text_format, classifier=self.parts.classifier)

    def load_towers(self, config: Any) -> tuple[list[Any], list[str]]:
        towers, unused = super().load_towers(config)
        return towers, [name for name in unused if name.rpartition(".")[0] not in self._modules.values()]

    def head_weights(self) -> dict[str, Tensor]:
        import torch
        from safetensors import safe_open

        modules = self._modules.items()
        names = {f"{theirs}.{kind}": ours + kind for ours, theirs in modules for kind in ("weight", "bias")}
        weights: dict[str, Tensor] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                stored = {re.sub(WRAPPER_PREFIX, "", name): name for name in file.keys()}  # noqa: SIM118
                weights |= {names[name]: file.get_tensor(stored[name]).float() for name in names.keys() & stored.keys()}
        for ours, theirs in modules:
            if f"{ours}weight" not in weights:
                raise UserError(f"The reranker {self.name} lacks {theirs}.weight. Download or save it again.")
            weights.setdefault(f"{ours}bias", torch.zeros(len(weights[f"{ours}weight"])))
        return {**weights, "weight": weights["weight"].squeeze(0)}
