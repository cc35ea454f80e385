"""What a model was trained with besides its encoder: a pooling, further modules, prompts, or a reranker's head."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import Tokenizer, normalizers

from finetune.model.head_config import HeadConfig
from finetune.model.heads.head import Classifier, VectorModule
from finetune.sources.reranker import reranker_head, reranker_reduction
from finetune.sources.sentence_transformer import SETTINGS_FILE, read_json, read_modules
from polyenc_core.storage import Json
from pretrain.formats import ENCODER
from pretrain.model.model_files import TEXT_LENGTH_FILE, unread_weight_files, usable_positions
from pretrain.objectives import MIXTURES, splits_pairs
from shards.tokenizer import FILES, TextTokenizer

# The usual names of the prompts for contexts, and for candidates.
_PROMPT_NAMES = (("query",), ("document", "passage", "corpus"))
USUAL_LENGTH = 512


def encoder_width(model: Json) -> int:
    return int(model.get("hidden_size") or model.get("dim") or 768)


def _prompts(settings: Json, is_reranker: bool) -> tuple[str, str]:
    named, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
    context, candidate = (
        next((str(named[name]) for name in (*names, default) if named.get(name)), "") for names in _PROMPT_NAMES
    )
    return context, "" if is_reranker else candidate  # A reranker has one prompt, before the pair.


@dataclass(frozen=True)
class TrainedParts:
    # None if the model names no pooling.
    reduction: str | None = None
    modules: tuple[VectorModule, ...] = ()
    normalizes: bool = False
    # Before a context, and before a candidate.
    prompts: tuple[str, str] = ("", "")
    pools_prompt: bool = True
    # A reranker's head, which reads the `reduction`.
    classifier: Classifier | None = None
    # As sentence-transformers names it.
    similarity: str = "cosine"
    # In words, the parts that polyenc cannot run.
    unsupported: tuple[str, ...] = ()
    # Further files of weights, which neither transformers nor a module reads.
    unread_files: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path, model: Json) -> Self:
        """Of a Hugging Face folder, whose config.json is `model`."""
        settings = read_json(folder / SETTINGS_FILE)
        if classifier := reranker_head(model):
            prompts, unread = _prompts(settings, True), tuple(unread_weight_files(folder))
            return cls(reranker_reduction(model), prompts=prompts, classifier=classifier, unread_files=unread)
        own = read_modules(folder, encoder_width(model))
        return cls(
            reduction=own.reduction or ("first" if model.get("model_type") == "dpr" else None),
            modules=tuple(own.modules),
            normalizes=own.normalizes,
            prompts=_prompts(settings, False),
            pools_prompt=own.pools_prompt,
            similarity=str(settings.get("similarity_fn_name") or "cosine"),
            unsupported=tuple(own.unsupported),
            unread_files=tuple(unread_weight_files(folder, [path.parent for path in own.weight_files.values()])),
        )

    @classmethod
    def of_fine_tuned(cls, config: HeadConfig) -> Self:
        prompts = config.text_format.prompts
        return cls(
            reduction=config.reduction,
            modules=config.modules,
            normalizes=config.normalize,
            prompts=(prompts.context, prompts.candidate),
            pools_prompt=not any(config.unpooled_tokens),
            classifier=config.classifier,
        )

    def has_modules_for(self, reduction: str) -> bool:
        """Whether it has modules that take vectors of this reduction's width."""
        return bool(self.modules) and reduction.count("+") == (self.reduction or "").count("+")


def own_tokenizer(folder: Path) -> TextTokenizer:
    """sentence-transformers can lower-case texts for a tokenizer that does not."""
    tokenizer = TextTokenizer.open(folder)
    if not read_json(folder / TEXT_LENGTH_FILE).get("do_lower_case"):
        return tokenizer
    backend = Tokenizer.from_buffer(tokenizer.files[FILES[0]])
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    # The tokenizer's own class would build its usual normalizer again.
    config = {**json.loads(tokenizer.files[FILES[1]]), "tokenizer_class": "PreTrainedTokenizerFast"}
    return TextTokenizer({FILES[0]: backend.to_str().encode(), FILES[1]: json.dumps(config).encode()}, folder)


def trained_length(folder: Path) -> int:
    """The most tokens that a text should have, special tokens included."""
    stated = read_json(folder / TEXT_LENGTH_FILE).get("max_seq_length")
    of_tokenizer = read_json(folder / "tokenizer_config.json").get("model_max_length") or USUAL_LENGTH
    return min(int(stated or min(of_tokenizer, USUAL_LENGTH)), usable_positions(read_json(folder / "config.json")))


class ContrastivePretraining(NamedTuple):
    tokens: int
    longest_pair: int
    from_scratch: bool


def contrastive_pretraining(folder: Path) -> ContrastivePretraining | None:
    """How `polyenc pretrain` trained this encoder, if it did so by matching the vectors of texts."""
    origin = ENCODER.read(folder) if ENCODER.is_at(folder) else {}
    objectives = origin.get("settings", {}).get("objectives")
    # A branch has the files of its parent, which may have had other objectives.
    if not origin or not (
        (folder / TEXT_LENGTH_FILE).exists() or (objectives in MIXTURES and splits_pairs(objectives))
    ):
        return None
    return ContrastivePretraining(origin["tokens"], trained_length(folder), origin["settings"]["encoder"] is not None)
