"""ParlAI's TransformerEncoder is a BERT under other names."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from transformers import BertConfig, BertModel

from finetune.sources.parlai.vocabulary import Vocabulary
from polyenc_core.storage import Json

_MODULES = {
    "embeddings": "embeddings.word_embeddings",
    "position_embeddings": "embeddings.position_embeddings",
    "segment_embeddings": "embeddings.token_type_embeddings",
    "norm_embeddings": "embeddings.LayerNorm",
}
_MODULES_OF_A_LAYER = {
    "attention.q_lin": "attention.self.query",
    "attention.k_lin": "attention.self.key",
    "attention.v_lin": "attention.self.value",
    "attention.out_lin": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "norm2": "output.LayerNorm",
}
# For fp16, ParlAI pads its embeddings to a multiple of this.
_PADDED_TO = 8


def _bert_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
        return f"encoder.layer.{layer[1]}.{_MODULES_OF_A_LAYER[layer[2]]}.{kind}"
    return f"{_MODULES[module]}.{kind}"


def _word_embeddings(words: Tensor, options: Json, vocabulary: Vocabulary) -> Tensor:
    tokenizer, size = vocabulary
    if not size <= len(words) < size + _PADDED_TO:
        raise ValueError(f"it has {len(words):,} word embeddings, and its dictionary {size:,} tokens")
    words = torch.cat([words[:size], words[tokenizer.unknown_id].expand(tokenizer.size - size, -1)])
    return words * math.sqrt(words.shape[1]) if options["embeddings_scale"] else words


def bert_of(weights: dict[str, Tensor], options: Json, vocabulary: Vocabulary) -> Any:
    """`weights` are one encoder's, without its prefix."""
    words = _word_embeddings(weights["embeddings.weight"], options, vocabulary)
    width = words.shape[1]
    segments = weights.get("segment_embeddings.weight", torch.zeros(2, width))
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=width,
        num_hidden_layers=sum(name.endswith(".ffn.lin1.weight") for name in weights),
        num_attention_heads=options["n_heads"],
        intermediate_size=len(weights["layers.0.ffn.lin1.weight"]),
        hidden_act=options["activation"],
        max_position_embeddings=len(weights["position_embeddings.weight"]),
        type_vocab_size=max(2, len(segments)),
        layer_norm_eps=1e-5,
        pad_token_id=vocabulary.tokenizer.pad_id,
    )
    changed = {"embeddings.weight": words, "segment_embeddings.weight": segments.expand(config.type_vocab_size, -1)}
    renamed = {_bert_name(name): value for name, value in {**weights, **changed}.items()}
    # No head reads the pooler, but Hugging Face's class expects one.
    pooler = {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    model = BertModel(config)
    model.load_state_dict(renamed | pooler)
    return model
