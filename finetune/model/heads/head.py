"""What a row of `HEADS` knows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

from polyenc_core.settings import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.outputs import Outputs
    from finetune.model.vectors import CandidateVectors

POOLINGS = ("first", "mean", "mean-first", "max", "last", "mean-sqrt", "weighted-mean")


def _check_reduction(reduction: str) -> str:
    if not all(pooling in POOLINGS for pooling in reduction.split("+", len(POOLINGS))):
        raise ValueError(f"Choose one of {', '.join(POOLINGS)}, or join several with +")
    return reduction


# A pooling, or several whose vectors are concatenated, as in first+mean.
Reduction = Annotated[str, AfterValidator(_check_reduction)]
Activation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]
CodeKind = Literal["learnt", "first", "last", "last-and-first"]
# Gives one of a head's parameters by its name, in fp32.
Weights = Callable[[str], "Tensor"]


class PoolingKeys(Settings):
    heading = "heads with one vector for a candidate or a pair"

    reduction: Reduction = setting("mean", f"The pooling: {', '.join(POOLINGS)}; or several, as in first+mean.")
    reduction_tokens: int = setting(16, "mean-first takes this many outputs.", ge=1, le=4096)


class TowerKeys(Settings):
    heading = "dual encoders"

    shared_tower: bool = setting(False, "One tower for contexts and candidates, instead of two.")


@dataclass(frozen=True)
class Classifier:
    """The hidden layer that a Hugging Face reranker has before its score."""

    activation: Literal["tanh", "relu", "gelu"]
    # Of a layer norm after the activation, if there is one.
    norm_eps: float | None = None


@dataclass(frozen=True)
class VectorModule:
    """A step after the pooling, as sentence-transformers has them."""

    kind: Literal["dense", "layer_norm", "normalize", "truncate"]
    # Of the vectors that it gives.
    width: int
    # These three are for a dense one.
    activation: Activation = "identity"
    bias: bool = True
    residual: bool = False


@dataclass(frozen=True)
class HeadOptions:
    """The keys of `polyenc finetune` that a head reads."""

    arch: str
    codes: int
    code_kind: CodeKind
    reduction: Reduction
    reduction_tokens: int
    shared_tower: bool
    # Multiplies the towers' outputs, so that the softmaxes do not start saturated.
    output_scale: float
    token_width: int = field(default=128, kw_only=True)
    classifier: Classifier | None = field(default=None, kw_only=True)
    # A cross-encoder adds this to every score, so it changes no order and is never trained. ParlAI's have one.
    score_offset: float = field(default=0.0, kw_only=True)
    # Both sides' vectors go through these. With `normalize`, each then has the length `output_scale`.
    modules: tuple[VectorModule, ...] = field(default=(), kw_only=True)
    normalize: bool = field(default=False, kw_only=True)
    # The pooling leaves out this many tokens at the start of a context, and of a candidate: those of a prompt.
    unpooled_tokens: tuple[int, int] = field(default=(0, 0), kw_only=True)
    # The head's keys that have no field here.
    extras: dict[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    def poolings(self) -> list[str]:
        return self.reduction.split("+")


class ContextVectors(NamedTuple):
    vectors: Tensor  # [contexts, vectors, width]
    # [contexts], where a short context may have fewer vectors than the others.
    counts: Tensor | None = None

    def absent(self) -> Tensor | None:
        """[contexts, vectors]: true for the padding."""
        import torch

        if self.counts is None:
            return None
        return torch.arange(self.vectors.shape[1], device=self.vectors.device) >= self.counts[:, None]

    def take(self, rows: slice) -> ContextVectors:
        return ContextVectors(self.vectors[rows], None if self.counts is None else self.counts[rows])

    def separate(self) -> list[ContextVectors]:
        """Each context alone, without padding."""
        counts = [None] * len(self.vectors) if self.counts is None else self.counts.tolist()
        return [ContextVectors(vectors[None, :count]) for vectors, count in zip(self.vectors, counts, strict=True)]


@dataclass(frozen=True)
class Dual:
    """Contexts and candidates are encoded apart, so candidates can be cached, and are each other's negatives."""

    context_vectors: Callable[[Outputs, HeadOptions, Weights], ContextVectors]
    # [candidates, width], or `per_token` [candidates, longest, width]
    candidate_vectors: Callable[[Outputs, HeadOptions, Weights], Tensor]
    # [contexts, candidates], from that tensor, or `per_token` from `CandidateVectors`
    scores: Callable[[ContextVectors, Any], Tensor]
    # Where a score is a weighted mean of dot products: that mean, from (products, dim, absent). The largest product
    # then bounds the score, which lets exact search prune and approximate search work.
    mean_of_products: Callable[[Tensor, int, Tensor | None], Tensor] | None = None
    # Both sides have a vector for each token, at most `token_width` wide. Approximate search takes the score to be a
    # sum over the candidate's vectors, each term in proportion to its vector's length.
    per_token: bool = False

    @property
    def can_approximate(self) -> bool:
        return self.per_token or self.mean_of_products is not None

    def score(self, contexts: ContextVectors, candidates: CandidateVectors) -> Tensor:
        return self.scores(contexts, candidates if self.per_token else candidates.rows)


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
    # The keys of `polyenc finetune` that it uses, besides the `TowerKeys` of every dual encoder.
    keys: tuple[type[Settings], ...] = (PoolingKeys,)
    # Keys whose default differs from the usual one.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Its default, if that is not to be calibrated.
    output_scale: float | None = None
    # Its trained weights fit another run if that has the same values of these options, and the same `extras`.
    weight_keys: tuple[str, ...] = ()
    describe: Callable[[HeadOptions], str] = lambda options: f"{options.arch}-encoder"
    # The floats that it holds for each token, for estimating memory.
    token_floats: Callable[[HeadOptions], int] = lambda _: 0

    @property
    def key_names(self) -> set[str]:
        towers = () if self.reads_pairs else TowerKeys.model_fields
        return {*towers, *(key for keys in self.keys for key in keys.model_fields)}

    @property
    def reads_pairs(self) -> bool:
        return isinstance(self.scoring, Cross)

    @property
    def per_token(self) -> bool:
        return isinstance(self.scoring, Dual) and self.scoring.per_token
