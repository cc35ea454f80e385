"""What a row of `SOURCES` knows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune.formats import damaged_model
from finetune.model.head_config import AnswerConfig, HeadConfig
from finetune.model.heads.head import Classifier, VectorModule
from finetune.model.heads.vector_modules import is_module_weight
from finetune.model.passages import split_passages
from finetune.model.prompts import GivenPrompts
from finetune.model.texts import Tokens
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import Json
from pretrain.model.model_files import read_encoder_config
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.towers import Model


@dataclass(frozen=True)
class TrainedParts:
    """What a model was trained with besides its encoder."""

    # None if the model names no pooling.
    reduction: str | None = None
    modules: tuple[VectorModule, ...] = ()
    normalizes: bool = False
    # Before a context, and before a candidate.
    prompts: tuple[str, str] = ("", "")
    pools_prompt: bool = True
    # A reranker's head, which reads the `reduction`.
    classifier: Classifier | None = None
    # As sentence-transformers names it.
    similarity: str = "cosine"
    # In words, the parts that polyenc cannot run.
    unsupported: tuple[str, ...] = ()
    # Further files of weights, which neither transformers nor a module reads.
    unread_files: tuple[str, ...] = ()

    def has_modules_for(self, reduction: str) -> bool:
        """Whether it has modules that take vectors of this reduction's width."""
        return bool(self.modules) and reduction.count("+") == (self.reduction or "").count("+")


class ContrastivePretraining(NamedTuple):
    tokens: int
    longest_pair: int
    from_scratch: bool


class Source(ABC):
    """A model's folder. Only the methods that load weights import torch."""

    # Of a model that has a head of ours.
    design: HeadConfig | None = None
    # How `polyenc pretrain` trained it, if that was by matching the vectors of texts.
    contrastive: ContrastivePretraining | None = None
    # Its polyenc.json, if it has one.
    description: Json
    parts: TrainedParts
    answers: AnswerConfig

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.encoder_folder = folder, name, folder

    @staticmethod
    @abstractmethod
    def recognises(folder: Path) -> bool: ...

    @cached_property
    def encoder(self) -> Json:
        """The config.json of its encoder."""
        return read_encoder_config(self.encoder_folder, self.name)

    @property
    def width(self) -> int:
        return int(self.encoder.get("hidden_size") or self.encoder.get("dim") or 768)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.read(self.encoder_folder)

    @property
    def matches_texts(self) -> bool:
        """Whether it was trained so that the vectors of texts that belong together are near."""
        return self.contrastive is not None

    def candidate_limit(self) -> int | None:
        """The tokens of a candidate that it was trained to read, if that is known."""
        return None

    def arch(self, asked: Json) -> str | None:
        """The head that training continues, where the `asked` keys name none."""
        return self.design.arch if self.design else None

    @abstractmethod
    def fingerprint(self) -> str:
        """Of what training starts from."""

    @abstractmethod
    def check(self) -> None:
        """Refuse a model that cannot rank as it is, without loading it."""

    def tower_config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.encoder_folder, trust_remote_code=False)
        except Exception as error:  # transformers has many kinds.
            raise UserError(
                f"{self.name} is no model that transformers knows ({first_line(error)[:150]}). Choose another."
            ) from None

    @abstractmethod
    def load_towers(self, config: Any) -> tuple[list[Any], list[str]]:
        """Its encoders under this `tower_config`, and the names of the weights that nothing has a place for."""

    def head_weights(self) -> dict[str, Tensor]:
        """Those of its head and its modules, by their names in a head of ours."""
        return {}

    @abstractmethod
    def load_ranker(self, prompts: GivenPrompts) -> tuple[Model, str]:
        """The model as it is, and a fingerprint that differs between any two that could give different vectors."""

    def load_head(self, model: Model, with_head: bool = True) -> None:
        """Give `model` the modules that it keeps, and `with_head` the other weights too."""
        placeholders, has_modules = model.head.state_dict(), bool(model.config.modules)

        def is_kept(name: str) -> bool:
            return has_modules if is_module_weight(name) else with_head

        stored = self.head_weights() if with_head or has_modules else {}
        kept = {name: value for name, value in stored.items() if is_kept(name)}
        for name in sorted(filter(is_kept, placeholders.keys() | kept.keys())):
            if name not in kept or name not in placeholders or kept[name].shape != placeholders[name].shape:
                raise damaged_model(self.folder, f"its weights do not fit its config, at {name}")
        model.head.load_state_dict(placeholders | kept)


@dataclass(frozen=True)
class StoredModel:
    model: Model
    tokenizer: TextTokenizer
    # Differs between any two models that could give different vectors.
    fingerprint: str
    answers: AnswerConfig = field(default_factory=AnswerConfig)

    def tokenize(self, texts: Iterable[str]) -> Tokens:
        return self.model.text_format.tokenize(self.tokenizer, texts)

    def split(self, texts: Sequence[str]) -> list[list[str]]:
        """Each candidate's passages."""
        if not self.answers.passages:
            return [[text] for text in texts]
        return split_passages(self.tokenizer, self.model.text_format.max_candidate_tokens, texts)
