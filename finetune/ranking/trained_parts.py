"""What a Hugging Face model was trained with above its encoder: a pooling, prompts, or a reranker's head."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune.ranking.heads.head import Classifier, Reduction
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.formats import ENCODER
from pretrain.model.model_files import TEXT_LENGTH_FILE, usable_positions

if TYPE_CHECKING:
    from torch import Tensor

# sentence-transformers has two spellings of each pooling.
_REDUCTIONS: dict[str, Reduction] = {
    "cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max"
}  # fmt: skip
# The usual names of the prompts for contexts, and for candidates.
_PROMPT_NAMES = (("query",), ("document", "passage", "corpus"))
_USUAL_LENGTH = 512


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


def _read(path: Path) -> Any:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def pooling_modes(folder: Path) -> list[str]:
    """Those that a sentence-transformers folder names."""
    pooling = _read(folder / "1_Pooling" / "config.json")
    if named := pooling.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    return [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]


def own_reduction(folder: Path, model: Json) -> Reduction | None:
    """None if the model names none, or one that polyenc lacks."""
    if modes := pooling_modes(folder):
        return _REDUCTIONS.get(modes[0]) if len(modes) == 1 else None
    return "first" if model.get("model_type") == "dpr" else None


def prompts(folder: Path) -> list[str]:
    """What a sentence-transformers model puts before a context, and before a candidate."""
    stored = _read(folder / "config_sentence_transformers.json")
    named, default = stored.get("prompts") or {}, stored.get("default_prompt_name")
    return [next((str(named[name]) for name in (*names, default) if named.get(name)), "") for names in _PROMPT_NAMES]


def trained_length(folder: Path) -> int:
    """The most tokens that a text should have, special tokens included."""
    stated = _read(folder / TEXT_LENGTH_FILE).get("max_seq_length")
    of_tokenizer = _read(folder / "tokenizer_config.json").get("model_max_length") or _USUAL_LENGTH
    return min(int(stated or min(of_tokenizer, _USUAL_LENGTH)), usable_positions(_read(folder / "config.json")))


class ContrastivePretraining(NamedTuple):
    tokens: int
    longest_pair: int
    from_scratch: bool


def contrastive_pretraining(folder: Path) -> ContrastivePretraining | None:
    """How `polyenc pretrain` trained this encoder, if it did so by matching the vectors of texts."""
    if not ENCODER.is_at(folder) or not (folder / TEXT_LENGTH_FILE).exists():
        return None
    origin = ENCODER.read(folder)
    return ContrastivePretraining(origin["tokens"], trained_length(folder), origin["settings"]["encoder"] is not None)


def _has_projection(folder: Path, model: Json) -> bool:
    return any(folder.glob("[0-9]_Dense")) or bool(model.get("model_type") == "dpr" and model.get("projection_dim"))


def part_beyond_pooling(folder: Path, model: Json) -> str | None:
    """What the model was trained with, and a cosine of its pooled outputs would leave out."""
    if is_classifier(model):
        return "a trained head"
    if model.get("model_type") == "dpr":
        return "a separate encoder for the other side"
    if _has_projection(folder, model):
        return "a projection after the pooling"
    if any(prompts(folder)) and _read(folder / "1_Pooling" / "config.json").get("include_prompt") is False:
        return "include_prompt=false"
    return "do_lower_case=true" if _read(folder / TEXT_LENGTH_FILE).get("do_lower_case") else None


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


def reranker_weights(folder: Path) -> dict[str, Tensor]:
    """The head's weights, by their names in a cross-encoder."""
    import torch
    from safetensors import safe_open

    layers = _RERANKERS[_read(folder / "config.json").get("model_type", "bert")]
    modules = {"dense_": layers.dense, "": layers.output, **({"norm_": layers.norm} if layers.norm else {})}
    names = {f"{theirs}.{kind}": ours + kind for ours, theirs in modules.items() for kind in ("weight", "bias")}
    weights: dict[str, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            weights |= {names[name]: file.get_tensor(name).float() for name in names.keys() & file.keys()}
    for ours, theirs in modules.items():
        if f"{ours}weight" not in weights:
            raise UserError(f"The reranker in {folder} lacks {theirs}.weight of its head. Download or save it again.")
        weights.setdefault(f"{ours}bias", torch.zeros(len(weights[f"{ours}weight"])))
    return {**weights, "weight": weights["weight"].squeeze(0)}


def unused_parts(folder: Path, model: Json, reduction: Reduction, keeps_head: bool) -> list[str]:
    """What the model was trained with, and a run with these settings leaves out."""
    parts = []
    if (modes := pooling_modes(folder)) and own_reduction(folder, model) != reduction:
        parts.append(f"its pooling ({' and '.join(modes)}; the reduction is {reduction})")
    if is_classifier(model) and not keeps_head:
        kept_by = " (--arch cross keeps it, with keep_head=true)" if reranker_head(model) else ""
        parts.append(f"its trained head{kept_by}")
    if _has_projection(folder, model):
        parts.append("its projection after the pooling")
    if any((_read(folder / "config_sentence_transformers.json").get("prompts") or {}).values()):
        parts.append("its prompts")
    return parts
