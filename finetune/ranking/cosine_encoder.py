"""An encoder that was never fine-tuned here, used as a bi-encoder: the score is the cosine of two pooled vectors."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from finetune.ragged import Ragged
from finetune.ranking.head_config import HeadConfig
from finetune.ranking.heads import bi
from finetune.ranking.heads.head import ContextVectors, HeadOptions, Reduction, Weights
from finetune.ranking.model import DualEncoder
from finetune.ranking.outputs import Outputs
from finetune.ranking.texts import TextFormat, Texts
from finetune.ranking.trained_parts import prompts, trained_length
from polyenc_core.arrays import Ints
from shards.tokenizer import TextTokenizer


@dataclass(frozen=True)
class PromptedFormat(TextFormat):
    """Each side's prompt stands before its text."""

    context_prompt: list[int]
    candidate_prompt: list[int]

    def _with(self, prompt: list[int]) -> TextFormat:
        special = replace(self.special, prefix=self.special.prefix + prompt)
        return TextFormat(special, self.max_context_tokens, self.max_candidate_tokens)

    def contexts(self, tokens: Ragged, contexts: Ragged) -> Texts:
        return self._with(self.context_prompt).contexts(tokens, contexts)

    def candidates(self, tokens: Ragged, rows: Ints) -> Texts:
        return self._with(self.candidate_prompt).candidates(tokens, rows)


def own_text_format(folder: Path, tokenizer: TextTokenizer) -> PromptedFormat:
    """With the prompts and the length that the model's folder gives."""
    special = tokenizer.special_tokens
    room = trained_length(folder) - special.single_specials
    context, candidate = (tokens.tolist() for tokens in tokenizer.encode([text.strip() for text in prompts(folder)]))
    return PromptedFormat(special, max(1, room - len(context)), max(1, room - len(candidate)), context, candidate)


def _unit_vectors(outputs: Outputs, options: HeadOptions, weights: Weights) -> Tensor:
    return nn.functional.normalize(bi.text_vectors(outputs, options, weights), dim=-1)


_COSINE = replace(
    bi.SCORING,
    context_vectors=lambda *inputs: ContextVectors(_unit_vectors(*inputs)[:, None]),
    candidate_vectors=_unit_vectors,
)


def cosine_encoder(tower: Any, text_format: TextFormat, reduction: Reduction = "mean") -> DualEncoder:
    unread: dict[str, Any] = {"codes": 1, "code_kind": "learnt", "reduction_tokens": 1}
    config = HeadConfig("bi", reduction=reduction, shared_tower=True, output_scale=1, text_format=text_format, **unread)
    return DualEncoder(config, [tower], _COSINE)
