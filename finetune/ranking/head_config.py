"""What a fine-tuned model is besides its weights. Its `polyenc.json` stores this."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter

from finetune.ranking.texts import TextFormat
from polyenc_core.storage import Json

Arch = Literal["bi", "poly", "cross"]
Reduction = Literal["first", "mean", "mean-first"]
CodeKind = Literal["learnt", "first", "last", "last-and-first"]
# Of the towers, when a model is not training. auto is fp16 on a GPU that is built for it.
InferencePrecision = Literal["auto", "fp32"]


@dataclass(frozen=True)
class HeadConfig:
    arch: Arch
    codes: int
    code_kind: CodeKind
    reduction: Reduction
    reduction_tokens: int
    shared_tower: bool
    # Multiplies the towers' outputs, so that the softmaxes do not start saturated.
    output_scale: float
    text_format: Annotated[TextFormat, Field(alias="layout")]

    @property
    def tower_names(self) -> tuple[str, ...]:
        """The folders of a stored model."""
        return ("context",) if self.arch == "cross" or self.shared_tower else ("context", "candidate")

    @property
    def longest_text(self) -> int:
        text_format = self.text_format
        if self.arch == "cross":
            return text_format.max_context_tokens + text_format.max_candidate_tokens + text_format.special.pair_specials
        return (
            max(text_format.max_context_tokens, text_format.max_candidate_tokens) + text_format.special.single_specials
        )

    def __str__(self) -> str:
        codes = f" with {self.codes} codes ({self.code_kind})" if self.arch == "poly" else ""
        return f"{self.arch}-encoder{codes}"

    def to_json(self) -> Json:
        return dict(TypeAdapter(HeadConfig).dump_python(self, by_alias=True))

    @classmethod
    def from_json(cls, stored: object) -> Self:
        head_config = TypeAdapter(cls).validate_python(stored)
        sizes = (
            head_config.codes,
            head_config.reduction_tokens,
            head_config.text_format.max_context_tokens,
            head_config.text_format.max_candidate_tokens,
        )
        if not all(0 < size <= 2**16 for size in sizes):
            raise ValueError("a size is out of range")
        return head_config
