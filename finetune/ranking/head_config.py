"""What a fine-tuned model is besides its weights. Its `polyenc.json` stores this."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter

from finetune.ranking.heads import head_named
from finetune.ranking.heads.head import Head, HeadOptions
from finetune.ranking.texts import TextFormat
from polyenc_core.storage import Json

# Of the towers, when a model is not training. auto is fp16 on a GPU that is built for it.
InferencePrecision = Literal["auto", "fp32"]


@dataclass(frozen=True)
class HeadConfig(HeadOptions):
    shared_tower: bool
    # Multiplies the towers' outputs, so that the softmaxes do not start saturated.
    output_scale: float
    text_format: Annotated[TextFormat, Field(alias="layout")]

    @property
    def head(self) -> Head:
        return head_named(self.arch)

    @property
    def tower_names(self) -> tuple[str, ...]:
        """The folders of a stored model."""
        return ("context",) if self.head.reads_pairs or self.shared_tower else ("context", "candidate")

    @property
    def longest_text(self) -> int:
        text = self.text_format
        if self.head.reads_pairs:
            return text.max_context_tokens + text.max_candidate_tokens + text.special.pair_specials
        return max(text.max_context_tokens, text.max_candidate_tokens) + text.special.single_specials

    def __str__(self) -> str:
        codes = f" with {self.codes} codes ({self.code_kind})" if self.head.uses_codes else ""
        return f"{self.arch}-encoder{codes}"

    def to_json(self) -> Json:
        return dict(
            TypeAdapter(HeadConfig).dump_python(
                self, by_alias=True, exclude=None if self.classifier else {"classifier"}
            )
        )

    @classmethod
    def from_json(cls, stored: object) -> Self:
        config = TypeAdapter(cls).validate_python(stored)
        head_named(config.arch)
        text = config.text_format
        sizes = (config.codes, config.reduction_tokens, text.max_context_tokens, text.max_candidate_tokens)
        if not all(0 < size <= 2**16 for size in sizes):
            raise ValueError("a size is out of range")
        return config
