"""Ranking with a Hugging Face model as it is: a reranker with its head, or an encoder with its pooling and modules."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModel, BertConfig

from finetune.model.cosine_encoder import own_text_format, untrained_config
from finetune.model.head_config import HeadConfig
from finetune.model.heads.vector_modules import is_module_weight
from finetune.model.prompts import GivenPrompts, Prompts
from finetune.model.texts import TextFormat
from finetune.model.towers import CrossEncoder, DualEncoder, build_model
from finetune.sources.reranker import reranker_head, reranker_modules, reranker_weights
from finetune.sources.sentence_transformer import read_modules
from finetune.sources.source import TrainedParts, encoder_width, own_tokenizer, trained_length
from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import Json, fingerprint, sha256_of
from pretrain.formats import ENCODER
from pretrain.model.loading import load_encoder
from pretrain.model.model_files import (
    check_vocabulary,
    describe_weights,
    model_fingerprint,
    read_encoder_config,
    usable_positions,
)
from shards.tokenizer import TextTokenizer

_DPR_KEYS = ("model_type", "architectures", "projection_dim")


def _refuse_to_leave_out(parts: list[str], name: str) -> None:
    if parts:
        raise UserError(
            f"polyenc cannot rank with {name} as it is, since that would leave out {'; '.join(parts)}. Choose "
            f"another model, or train a head on its encoder: polyenc finetune --init {name} --train FILE --out RUN"
        )


def checked_parts(folder: Path, name: str) -> tuple[Json, TrainedParts]:
    """Its config.json and its parts. A model is refused if these show that it cannot run whole."""
    if ENCODER.is_at(folder):
        ENCODER.read(folder)  # Refuses a newer format.
    encoder = read_encoder_config(folder, name)
    parts = TrainedParts.read(folder, encoder)
    lacking = list(parts.unsupported)
    if encoder.get("model_type") == "dpr":
        lacking.append("its separate encoder for the other side")
    # Between unit vectors, the Euclidean distance gives the same order as the cosine.
    if parts.similarity not in ("cosine", "dot", "dot_product", *(["euclidean"] if parts.normalizes else [])):
        lacking.append(f"its {parts.similarity} similarity")
    _refuse_to_leave_out(lacking, name)
    return encoder, parts


def read_tower_config(folder: Path, name: str) -> Any:
    try:
        tower = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers has many kinds.
        raise UserError(
            f"{name} is no model that transformers knows ({first_line(error)[:150]}). Choose another."
        ) from None
    if tower.model_type == "dpr":  # A DPR encoder is a BERT under other names.
        return BertConfig(**{key: value for key, value in tower.to_dict().items() if key not in _DPR_KEYS})
    return tower


def load_tower(folder: Path, name: str, encoder: Json) -> tuple[Any, list[str]]:
    """The folder's encoder, and those of its weights that belong neither to that nor to a reranker's head."""
    tower, _, unused = load_encoder(AutoModel, folder, name, config=read_tower_config(folder, name))
    head = reranker_modules(encoder).values() if reranker_head(encoder) else ()
    return tower, [key for key in unused if key.rpartition(".")[0] not in head]


def own_head_weights(folder: Path, encoder: Json, config: HeadConfig) -> dict[str, Tensor]:
    """The folder's weights for the classifier or the modules that `config` has."""
    if config.classifier:
        return reranker_weights(folder, encoder)
    return read_modules(folder, encoder_width(encoder)).weights() if config.modules else {}


def load_head_weights(model: DualEncoder | CrossEncoder, weights: dict[str, Tensor], folder: Path) -> None:
    """Codes may be absent, and then stay random. Every other weight of a classifier or a module must be there."""
    own = model.head.state_dict()
    needed = {name for name in own if model.config.classifier or is_module_weight(name)}
    for name in sorted(needed | weights.keys()):
        if name not in weights or name not in own or weights[name].shape != own[name].shape:
            raise UserError(f"The weights in {folder} do not fit its config, at {name}. Download or save it again.")
    model.head.load_state_dict(own | weights)


def _head_config(folder: Path, parts: TrainedParts, tokenizer: TextTokenizer, prompts: Prompts) -> HeadConfig:
    reduction, special = parts.reduction or "mean", tokenizer.special_tokens
    if parts.classifier:
        taken = special.pair_specials + len(prompts.context_tokens) + len(prompts.candidate_tokens)
        room = max(2, trained_length(folder) - taken)
        text_format = TextFormat(special, room, room, prompts=prompts, max_pair_tokens=room)
        return untrained_config("cross", reduction, text_format, classifier=parts.classifier)
    return untrained_config(
        "bi",
        reduction,
        own_text_format(folder, tokenizer, prompts),
        modules=parts.modules,
        normalize=parts.normalizes or parts.similarity == "cosine",
        unpooled_tokens=(0, 0) if parts.pools_prompt else prompts.unpooled_tokens(tokenizer),
    )


def _identity(folder: Path, encoder: Json, config: HeadConfig, tokenizer: TextTokenizer) -> str:
    """The prompt of contexts is left out, since an index does not depend on it."""
    text_format, files = config.text_format, read_modules(folder, encoder_width(encoder)).weight_files.values()
    prompts = text_format.prompts
    head = {key: value for key, value in config.to_json().items() if key not in ("layout", "unpooled_tokens")}
    texts = [text_format.max_candidate_tokens, prompts.candidate_tokens, prompts.space_before_text]
    weights = [model_fingerprint(folder), *map(sha256_of, files)]
    return fingerprint([weights, tokenizer.fingerprint, head, texts, config.unpooled_tokens[1]])


def load_hub_model(
    folder: Path, name: str, given: GivenPrompts
) -> tuple[DualEncoder | CrossEncoder, TextTokenizer, str]:
    """The model, its tokenizer and its fingerprint."""
    (encoder, parts), tokenizer = checked_parts(folder, name), own_tokenizer(folder)
    check_vocabulary(encoder, tokenizer.size, name)
    config = _head_config(folder, parts, tokenizer, Prompts.of(tokenizer, *given.over(parts.prompts)))
    if config.longest_text > usable_positions(encoder):
        raise UserError(
            f"The prompts leave no room in the {usable_positions(encoder)} positions of {name}. Shorten them."
        )
    tower, unused = load_tower(folder, name, encoder)
    _refuse_to_leave_out(describe_weights(unused), name)
    # Its own library ranks without them too: they may be a classifier on its vectors, or another kind of output.
    for part in describe_weights(parts.unread_files):
        warn(f"{name} ranks without {part}.")
    model = build_model(config, [tower])
    load_head_weights(model, own_head_weights(folder, encoder, config), folder)
    return model, tokenizer, _identity(folder, encoder, config, tokenizer)
