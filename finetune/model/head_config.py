"""What a fine-tuned model is besides its weights. Its `polyenc.json` stores this as `design` and `answers`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, PositiveInt, TypeAdapter

from finetune.model.heads import HEADS
from finetune.model.heads.head import Head, HeadOptions
from finetune.model.texts import TextFormat
from polyenc_core.errors import UserError
from polyenc_core.storage import Json

# Of the towers, when a model is not training. auto is fp16 on a GPU that is built for it.
InferencePrecision = Literal["auto", "fp32"]


@dataclass(frozen=True)
class HeadConfig(HeadOptions):
    text_format: Annotated[TextFormat, Field(alias="layout")]
    # The towers started with different word embeddings, so they cannot share one frozen table.
    separate_embeddings: bool = field(default=False, kw_only=True)

    @property
    def head(self) -> Head:
        return HEADS[self.arch]

    @property
    def tower_names(self) -> tuple[str, ...]:
        """The folders of a stored model."""
        return ("context",) if self.head.reads_pairs or self.shared_tower else ("context", "candidate")

    @property
    def longest_text(self) -> int:
        return self.text_format.longest_pair if self.head.reads_pairs else self.text_format.longest_single

    def __str__(self) -> str:
        return self.head.describe(self)

    def to_json(self) -> Json:
        """Without the defaults, so that a new field does not change the fingerprint of an older run's model."""
        return dict(TypeAdapter(HeadConfig).dump_python(self, mode="json", by_alias=True, exclude_defaults=True))

    @classmethod
    def from_json(cls, stored: object) -> Self:
        config = TypeAdapter(cls).validate_python(stored)
        if config.arch not in HEADS:
            raise UserError(
                f"There is no head '{config.arch}', only {', '.join(HEADS)}. Upgrade polyenc, or add it to HEADS."
            )
        text = config.text_format
        lengths = text.max_context_tokens, text.max_candidate_tokens, text.turns or 1
        sizes = (config.codes, config.reduction_tokens, *lengths)
        if not all(
            0 < size <= 2**16 for size in (*sizes, config.token_width, *(module.width for module in config.modules))
        ):
            raise ValueError("a size is out of range")
        return config

    @classmethod
    def untrained(cls, arch: str, reduction: str, text_format: TextFormat, **parts: Any) -> Self:
        """For a model that was not fine-tuned here: one tower, and no scale."""
        return cls(arch, 1, "learnt", reduction, 1, True, 1, text_format, **parts)


_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Calibration:
    inverse_temperature: Annotated[_Positive, Field(alias="sharpness")] = 1.0
    no_answer_score: FiniteFloat | None = None
    # The held-out rows that it was fitted on. With none, a confidence is only a softmax.
    rows: int = 0


@dataclass(frozen=True)
class Lexicon:
    """What the lexical part of a score needs. `finetune/search/lexical.py` has the formula."""

    weights: Annotated[tuple[FiniteFloat, ...], Field(min_length=4, max_length=4)]
    # The texts that were counted, and the terms of an average candidate.
    texts: PositiveInt
    average_length: _Positive
    # TERM:TEXTS for each of the common terms, with spaces between.
    term_counts: Annotated[str, Field(pattern=r"^([0-9]+:[0-9]+( |$))*$")]


@dataclass(frozen=True)
class AnswerConfig:
    """How a model's scores become answers."""

    # Whether an answer is also found by the questions that FAQ data stores with it.
    matches_questions: bool = False
    # The model's scores times this are logits.
    logit_scale: _Positive = 1.0
    calibration: Calibration = field(default_factory=Calibration)
    # Whether a long candidate is split into passages, instead of being cut.
    passages: bool = False
    # Of a turn encoder, from the last turn back. Empty until they are fitted.
    turn_weights: tuple[FiniteFloat, ...] = ()
    lexicon: Lexicon | None = None

    def to_json(self) -> Json:
        return dict(TypeAdapter(AnswerConfig).dump_python(self, by_alias=True))


# Encoders are trained on their cosines times about 20.
PLAIN_ENCODER = AnswerConfig(True, 20.0, Calibration(20.0), passages=True)
