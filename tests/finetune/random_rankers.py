"""Fine-tuned models with random weights, of any encoder and head, without a run."""

import torch
from transformers import AutoConfig, AutoModel

from finetune.model.head_config import HeadConfig
from finetune.model.prompts import Prompts
from finetune.model.texts import TextFormat
from finetune.model.towers import build_model
from finetune.sources.fine_tuned import seal_ranker

WIDTH = 32


def random_tower(encoder, tokenizer, **keys):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": WIDTH}
    ids = {f"{name}_token_id": tokenizer.pad_id for name in ("pad", "bos", "eos", "cls", "sep")}
    usual = {"vocab_size": max(1000, tokenizer.size), "max_position_embeddings": 64, "initializer_range": 0.2}
    return AutoModel.from_config(AutoConfig.for_model(encoder, **sizes | ids | usual | keys))


def save_ranker(folder, tokenizer, arch, encoder="bert", tower=(), prompts=("", ""), stored=(), **design):
    """A context keeps 30 tokens, and a candidate 20."""
    torch.manual_seed(0)
    text_format = TextFormat(
        tokenizer.special_tokens, 30, 20, prompts=Prompts.of(tokenizer, *prompts), turns=2 if arch == "turns" else None
    )
    usual = {"codes": 3, "code_kind": "learnt", "reduction": "mean", "reduction_tokens": 4, "output_scale": 0.7}
    config = HeadConfig.from_json({"arch": arch, "shared_tower": False, **usual, **design, "layout": text_format})
    towers = [random_tower(encoder, tokenizer, **dict(tower)) for _ in config.tower_names]
    for name, own in zip(config.tower_names, towers, strict=True):
        own.save_pretrained(folder / name)
        tokenizer.save(folder / name)
    head = build_model(config, towers).head.state_dict()
    moved = {name: value + 0.3 * torch.randn_like(value) for name, value in head.items()}
    seal_ranker(folder, config, moved, dict(stored))
    return folder
