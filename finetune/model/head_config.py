"""What a fine-tuned model is besides its weights. Its `polyenc.json` stores this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter

from finetune.formats import RANKER, ranker_kind
from finetune.model.heads import head_named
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
        return head_named(self.arch)

    @property
    def tower_names(self) -> tuple[str, ...]:
        """The folders of a stored model."""
        return ("context",) if self.head.reads_pairs or self.shared_tower else ("context", "candidate")

    @property
    def longest_text(self) -> int:
        return self.text_format.longest_pair if self.head.reads_pairs else self.text_format.longest_single

    def __str__(self) -> str:
        codes = f" with {self.codes} codes ({self.code_kind})" if self.head.uses_codes else ""
        return f"{self.arch}-encoder{codes}"

    def vector_width(self, tower_width: int) -> int:
        return min(tower_width, self.token_width) if self.head.per_token else super().vector_width(tower_width)

    def to_json(self) -> Json:
        """Without the defaults, so that a new field does not change the fingerprint of an older run's model."""
        return dict(TypeAdapter(HeadConfig).dump_python(self, mode="json", by_alias=True, exclude_defaults=True))

    @classmethod
    def from_json(cls, stored: object) -> Self:
        config = TypeAdapter(cls).validate_python(stored)
        head_named(config.arch)
        text = config.text_format
        sizes = (config.codes, config.reduction_tokens, text.max_context_tokens, text.max_candidate_tokens)
        if not all(
            0 < size <= 2**16 for size in (*sizes, config.token_width, *(module.width for module in config.modules))
        ):
            raise ValueError("a size is out of range")
        return config


def damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"The model {folder} is damaged: {cause}. Copy it again, or export it again from its run.")


def read_head_config(folder: Path, name: str) -> HeadConfig:
    """Of a fine-tuned model, or an ONNX export."""
    description = ranker_kind(folder).read(folder)
    try:
        return HeadConfig.from_json(description.get("design"))
    except UserError as error:
        raise UserError(f"Cannot load {name}. {error}") from None
    except ValueError:
        raise damaged(folder, f"its {RANKER.marker} describes no model") from None
