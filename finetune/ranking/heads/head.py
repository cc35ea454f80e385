"""What a row of `HEADS` knows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.ranking.outputs import Outputs

Reduction = Literal["first", "mean", "mean-first", "max"]
CodeKind = Literal["learnt", "first", "last", "last-and-first"]
# Gives one of a head's own parameters by its name, in fp32.
Weights = Callable[[str], "Tensor"]
_USUAL_DEFAULTS = {"global_batch_size": 64, "hard_negatives": 4, "valid_examples": 5000}


@dataclass(frozen=True)
class Classifier:
    """The hidden layer that a Hugging Face reranker has before its score."""

    activation: Literal["tanh", "relu", "gelu"]
    # Of a layer norm after the activation, if there is one.
    norm_eps: float | None = None


@dataclass(frozen=True)
class HeadOptions:
    """The keys of `polyenc finetune` that a head reads."""

    arch: str
    codes: int
    code_kind: CodeKind
    reduction: Reduction
    reduction_tokens: int
    classifier: Classifier | None = field(default=None, kw_only=True)


class ContextVectors(NamedTuple):
    vectors: Tensor  # [contexts, vectors, width]
    # [contexts], where a short context may have fewer vectors than the others.
    counts: Tensor | None = None

    def absent(self) -> Tensor | None:
        """[contexts, vectors]: true for the vectors past a context's own."""
        import torch

        if self.counts is None:
            return None
        return torch.arange(self.vectors.shape[1], device=self.vectors.device) >= self.counts[:, None]

    def take(self, rows: slice) -> ContextVectors:
        return ContextVectors(self.vectors[rows], None if self.counts is None else self.counts[rows])

    def separate(self) -> list[ContextVectors]:
        """Each context alone, with only its own vectors."""
        counts = [None] * len(self.vectors) if self.counts is None else self.counts.tolist()
        return [ContextVectors(own[None, :count]) for own, count in zip(self.vectors, counts, strict=True)]


@dataclass(frozen=True)
class Dual:
    """Contexts and candidates are encoded apart, so candidates can be cached, and are each other's negatives."""

    context_vectors: Callable[[Outputs, HeadOptions, Weights], ContextVectors]
    # [candidates, width]
    candidate_vectors: Callable[[Outputs, HeadOptions, Weights], Tensor]
    # [contexts, candidates]
    scores: Callable[[ContextVectors, Tensor], Tensor]
    # Where a score is a weighted mean of dot products: that mean, from (products, dim, absent). The largest product
    # then bounds the score, which lets exact search prune and approximate search work.
    mean_of_products: Callable[[Tensor, int, Tensor | None], Tensor] | None = None


@dataclass(frozen=True)
class Cross:
    """One tower reads a context and a candidate together."""

    # [pairs]
    scores: Callable[[Outputs, HeadOptions, Weights], Tensor]


@dataclass(frozen=True)
class Head:
    scoring: Dual | Cross
    # From the options, the towers' width and the key `code_range`.
    initial_weights: Callable[[HeadOptions, int, float], Mapping[str, Tensor]] = lambda *_: {}
    # Whether it reads `codes` and `code_kind`.
    uses_codes: bool = False
    # Keys of `polyenc finetune` whose default differs from the usual one.
    defaults: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.defaults.keys() - _USUAL_DEFAULTS.keys():
            raise ValueError(f"A head can have its own defaults only for {', '.join(_USUAL_DEFAULTS)}.")
        object.__setattr__(self, "defaults", {**_USUAL_DEFAULTS, **self.defaults})

    @property
    def reads_pairs(self) -> bool:
        return isinstance(self.scoring, Cross)
