"""What a fine-tuned model is besides its weights. Its `polyenc.json` stores this."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import TypeAdapter

from finetune.ranking.texts import TextLayout
from polyenc_core.storage import Json

Arch = Literal["bi", "poly", "cross"]
Reduction = Literal["first", "mean", "mean-first"]
CodeKind = Literal["learnt", "first", "last", "last-and-first"]
# Of the towers, when a model is not training. auto is fp16 on a GPU that is built for it.
InferencePrecision = Literal["auto", "fp32"]


@dataclass(frozen=True)
class Design:
    arch: Arch
    codes: int
    code_kind: CodeKind
    reduction: Reduction
    reduction_tokens: int
    shared_tower: bool
    # Multiplies the towers' outputs, so that the softmaxes do not start saturated.
    output_scale: float
    layout: TextLayout

    @property
    def tower_names(self) -> tuple[str, ...]:
        """The folders of a stored model."""
        return ("context",) if self.arch == "cross" or self.shared_tower else ("context", "candidate")

    @property
    def longest_text(self) -> int:
        layout = self.layout
        if self.arch == "cross":
            return layout.max_context_tokens + layout.max_candidate_tokens + layout.special.pair_specials
        return max(layout.max_context_tokens, layout.max_candidate_tokens) + layout.special.single_specials

    def __str__(self) -> str:
        codes = f" with {self.codes} codes ({self.code_kind})" if self.arch == "poly" else ""
        return f"{self.arch}-encoder{codes}"

    def to_json(self) -> Json:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: object) -> Self:
        design = TypeAdapter(cls).validate_python(stored)
        sizes = (
            design.codes,
            design.reduction_tokens,
            design.layout.max_context_tokens,
            design.layout.max_candidate_tokens,
        )
        if not all(0 < size <= 2**16 for size in sizes):
            raise ValueError("a size is out of range")
        return design
