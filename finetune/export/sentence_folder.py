"""A model as the modules of sentence-transformers, which that library saves itself."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Router, Transformer
from torch import Tensor, nn

from finetune.export.checks import SAMPLES, check_same, unpacked
from finetune.model.head_config import AnswerConfig
from finetune.model.heads.head import VectorModule
from finetune.model.heads.vector_modules import weight_name
from finetune.model.towers import DualEncoder, RankingModel
from finetune.ragged import Ragged
from finetune.search.ranker import Ranker
from finetune.sources.sentence_transformer import ACTIVATIONS, POOLING_NAMES
from finetune.sources.source import StoredModel
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.model_card import saving, write_card

_BI_USE = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)
model.similarity(model.encode_query(["a context"]), model.encode_document(["one reply", "another reply"]))"""
_CROSS_USE = """from sentence_transformers import CrossEncoder

CrossEncoder(folder).predict([("a context", "one reply"), ("a context", "another reply")])"""


def _check_expressible(stored: StoredModel) -> None:
    model, cure = stored.model, "Choose --to onnx, which takes every model."
    sample = stored.tokenize(SAMPLES[:1]), Ragged.from_rows([[0]])
    if isinstance(model, DualEncoder) and model.encode_contexts(*sample).vectors.shape[1] > 1:
        raise UserError(f"A {model.config} has several vectors for a text, and a SentenceTransformer has one. {cure}")
    if model.text_format.turns:
        raise UserError(f"A {model.config} weighs a vector for each turn, and a SentenceTransformer has one. {cure}")
    if lacking := [pooling for pooling in model.config.poolings if pooling not in POOLING_NAMES]:
        raise UserError(f"sentence-transformers has no pooling like {lacking[0]}. {cure}")


def _dense(weight: Tensor, bias: Tensor | None = None, activation: str = "identity", **options: Any) -> Any:
    function = next(getattr(nn, name)() for name, ours in ACTIVATIONS.items() if ours == activation)
    return Dense(weight.shape[1], len(weight), bias is not None, function, weight, bias, **options)


def _layer_norm(weight: Tensor, bias: Tensor) -> Any:
    module = LayerNorm(len(weight))
    module.norm.load_state_dict({"weight": weight, "bias": bias})
    return module


def _vector_module(module: VectorModule, weights: dict[str, Tensor], width: int) -> Any:
    """For vectors that come with this `width`."""
    if module.kind == "normalize":
        return Normalize()
    if module.kind == "truncate":
        return _dense(torch.eye(module.width, width))
    if module.kind == "layer_norm":
        return _layer_norm(weights["weight"], weights["bias"])
    dense = _dense(weights["weight"], weights.get("bias"), module.activation, use_residual=module.residual)
    if "residual" in weights:
        dense.residual.load_state_dict({"weight": weights["residual"]})
    return dense


def _vector_modules(model: RankingModel, width: int) -> list[Any]:
    """From a pooled vector of this `width` to a text's."""
    config, modules = model.config, []
    for number, module in enumerate(config.modules):
        start = weight_name(number, "")
        weights = {
            name.removeprefix(start): value for name, value in _head_weights(model).items() if name.startswith(start)
        }
        modules.append(_vector_module(module, weights, width))
        width = module.width
    modules += [Normalize()] if config.normalize else []
    return modules + ([_dense(config.output_scale * torch.eye(width))] if config.output_scale != 1 else [])


def _head_weights(model: RankingModel) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in model.head.state_dict().items()}


def _score_modules(model: RankingModel) -> list[Any]:
    """From a pair's pooled vector to its score. The output scale goes into the first layer."""
    config, weights = model.config, _head_weights(model)
    scale, classifier = config.output_scale, config.classifier
    if classifier is None:
        return [
            _dense(scale * weights["weight"][None], torch.tensor([config.score_offset]), module_output_name="scores")
        ]
    return [
        _dense(scale * weights["dense_weight"], weights["dense_bias"], classifier.activation),
        *([] if classifier.norm_eps is None else [_layer_norm(weights["norm_weight"], weights["norm_bias"])]),
        _dense(weights["weight"][None], weights["bias"], module_output_name="scores"),
    ]


def _pooled_tower(stored: StoredModel, side: int, longest: int, cut: str, scratch: Path) -> list[Any]:
    """`side` is 0 for contexts and -1 for candidates. A text of over `longest` tokens is `cut` on the left or right."""
    config, folder = stored.model.config, Path(tempfile.mkdtemp(dir=scratch))
    tower = unpacked(stored.model.towers[config.tower_names[side]])
    tower.save_pretrained(folder)
    stored.tokenizer.save(folder)
    has_segments = config.head.reads_pairs and getattr(tower.config, "type_vocab_size", 0) > 1
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if has_segments else [])]
    options = {"model_max_length": longest, "truncation_side": cut, "padding_side": "right", "model_input_names": names}
    transformer = Transformer(str(folder), processor_kwargs=options)
    modes = [POOLING_NAMES[pooling][0] for pooling in config.poolings]
    return [transformer, Pooling(tower.config.hidden_size, modes, include_prompt=not config.unpooled_tokens[side])]


def _bi_encoder(stored: StoredModel, scratch: Path) -> Any:
    """Even a shared tower gets two routes, since only that lets a context keep its end and a candidate its start."""
    text_format = stored.model.text_format
    prompts, specials = text_format.prompts, text_format.special.single_specials
    sides = (
        (0, len(prompts.context_tokens) + text_format.max_context_tokens, "right" if prompts.context else "left"),
        (-1, len(prompts.candidate_tokens) + text_format.max_candidate_tokens, "right"),
    )
    routes = [_pooled_tower(stored, side, tokens + specials, cut, scratch) for side, tokens, cut in sides]
    query, document = (
        [*route, *_vector_modules(stored.model, route[-1].get_embedding_dimension())] for route in routes
    )
    return SentenceTransformer(
        modules=[Router.for_query_document(query, document)],
        prompts={"query": prompts.context, "document": prompts.candidate},
        similarity_fn_name="dot",
        device="cpu",
    )


def _cross_encoder(stored: StoredModel, scratch: Path) -> Any:
    model, prompt = stored.model, stored.model.text_format.prompts.context
    return CrossEncoder(
        modules=[*_pooled_tower(stored, 0, model.config.longest_text, "right", scratch), *_score_modules(model)],
        prompts={"query": prompt} if prompt else None,
        default_prompt_name="query" if prompt else None,
        activation_fn=nn.Identity(),  # Its default is a sigmoid.
        device="cpu",
    )


def _scores(folder: Path, reads_pairs: bool, texts: list[str]) -> Tensor:
    """Of each text as a context with each as a candidate, as a user of the folder gets them."""
    if reads_pairs:
        pairs = list(itertools.product(texts, texts))
        scores = CrossEncoder(str(folder), device="cpu").predict(pairs, show_progress_bar=False)
        return torch.as_tensor(scores).view(len(texts), -1)
    model = SentenceTransformer(str(folder), device="cpu")
    sides = (encode(texts, show_progress_bar=False) for encode in (model.encode_query, model.encode_document))
    return torch.as_tensor(model.similarity(*sides))


def _differences(stored: StoredModel) -> list[str]:
    text_format, config = stored.model.text_format, stored.model.config
    limit = text_format.max_context_tokens
    found = []
    if stored.answers.lexicon:
        found.append(
            "sentence-transformers cannot carry the lexical part of the score, so it gives the neural part alone. "
            "`polyenc evaluate` shows what that costs; --to onnx keeps both."
        )
    if stored.answers.passages:
        found.append(
            f"sentence-transformers cuts a candidate of over {text_format.max_candidate_tokens} tokens, which polyenc "
            "splits into passages."
        )
    if text_format.cuts_candidate_suffix:
        found.append(
            f"A candidate of {text_format.max_candidate_tokens} tokens or more keeps its last special token in "
            "sentence-transformers, and loses it in polyenc as in ParlAI, so its scores differ."
        )
    if config.head.reads_pairs:
        longer = f"a context of over {limit} tokens or a candidate of over {text_format.max_candidate_tokens}"
        pair = f"a pair of over {config.longest_text} tokens"
        found.append(
            f"sentence-transformers cuts the end off the longer text of {pair}. polyenc keeps the end of a context, "
            f"so scores differ for {pair if text_format.max_pair_tokens else longer}."
        )
    elif text_format.prompts.context:
        found.append(
            f"To keep its prompt, a context of over {limit} tokens keeps its start in sentence-transformers. polyenc "
            "keeps its end, so its scores differ."
        )
    return found


def write_modules(stored: StoredModel, origin: Json, folder: Path) -> Json:
    _check_expressible(stored)
    config, reads_pairs = stored.model.config, stored.model.config.head.reads_pairs
    with tempfile.TemporaryDirectory(dir=folder) as scratch, saving(folder):
        model = (_cross_encoder if reads_pairs else _bi_encoder)(stored, Path(scratch))
        model.save_pretrained(str(folder), create_model_card=False)
    limit = min(config.text_format.max_context_tokens, config.text_format.max_candidate_tokens)
    lengths = stored.tokenize(SAMPLES).as_turns.lengths
    uncut = [text for text, length in zip(SAMPLES, lengths, strict=True) if 2 * length <= limit] or SAMPLES[:1]
    expected = torch.tensor(Ranker(replace(stored, answers=AnswerConfig())).score([[text] for text in uncut], uncut))
    check_same(_scores(folder, reads_pairs, uncut), expected, "sentence-transformers")
    separator = stored.tokenizer.decode([config.text_format.special.separator])
    turns = f"Join the turns of a context with {f' {separator} ' if separator else chr(10)!r}."
    log(turns)
    for difference in _differences(stored):
        warn(difference)
    task = "text-ranking" if reads_pairs else "sentence-similarity"
    metadata = f"library_name: sentence-transformers\npipeline_tag: {task}"
    summary = f"A {config} that ranks candidate texts for a context."
    write_card(
        folder, metadata, summary, _CROSS_USE if reads_pairs else _BI_USE, origin, [turns, *_differences(stored)]
    )
    return {}
