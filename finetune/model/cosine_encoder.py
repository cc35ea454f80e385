"""An encoder that was never fine-tuned here, used as a bi-encoder: the score is the cosine of two pooled vectors."""

from pathlib import Path
from typing import Any

from finetune.model.head_config import HeadConfig
from finetune.model.heads import bi
from finetune.model.heads.head import Reduction
from finetune.model.prompts import NO_PROMPTS, Prompts
from finetune.model.texts import TextFormat
from finetune.model.towers import DualEncoder
from finetune.sources.source import trained_length
from shards.tokenizer import TextTokenizer


def own_text_format(folder: Path, tokenizer: TextTokenizer, prompts: Prompts = NO_PROMPTS) -> TextFormat:
    """With the length that the model's folder gives."""
    room = trained_length(folder) - tokenizer.special_tokens.single_specials
    limits = (max(1, room - len(prompt)) for prompt in (prompts.context_tokens, prompts.candidate_tokens))
    return TextFormat(tokenizer.special_tokens, *limits, prompts=prompts)


def untrained_config(arch: str, reduction: Reduction, text_format: TextFormat, **parts: Any) -> HeadConfig:
    """One tower, and no scale."""
    unread: dict[str, Any] = {"codes": 1, "code_kind": "learnt", "reduction_tokens": 1}
    return HeadConfig(
        arch, reduction=reduction, shared_tower=True, output_scale=1, text_format=text_format, **unread, **parts
    )


def cosine_encoder(tower: Any, text_format: TextFormat, reduction: Reduction = "mean") -> DualEncoder:
    return DualEncoder(untrained_config("bi", reduction, text_format, normalize=True), [tower], bi.SCORING)
