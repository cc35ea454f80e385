"""The bi-, poly- and cross-encoder as one module: stock towers under a small head."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from finetune.ranking import heads
from finetune.ranking.design import Design
from finetune.ranking.texts import Texts
from pretrain.encoder import encode, use_own_kernels
from pretrain.packing import Packed, chunks_needed, split_by_length, to_device
from shards.tokenizer import Ints

# Tokens in one pass without gradients. On a CPU, larger ones fall out of the cache.
INFERENCE_TOKENS = {"cpu": 2048, "cuda": 32_768}


def pack(texts: Texts, device: torch.device) -> Packed:
    return Packed.of(texts.tokens.values, texts.segments, texts.lengths, device)


class ContextVectors(NamedTuple):
    vectors: Tensor  # [contexts, vectors, width]
    # [contexts], where a short context may have fewer vectors than the others.
    counts: Tensor | None

    def of_one(self, row: int) -> Tensor:
        return self.vectors[row, : None if self.counts is None else int(self.counts[row])]


class Head(nn.Module):
    """Its parameters are used inside its own forward pass, which is where ZeRO-3 makes them whole."""

    def __init__(self, design: Design, width: int, code_range: float) -> None:
        super().__init__()
        self.design = design
        if design.arch == "cross":
            # A bias would add the same to every candidate's score.
            self.weight = nn.Parameter(0.02 * torch.randn(width))
        elif design.arch == "poly" and design.code_kind == "learnt":
            self.codes = nn.Parameter(code_range * torch.rand(design.codes, width))

    def forward(self, outputs: heads.Outputs) -> tuple[Tensor, Tensor | None]:
        design = self.design
        if design.arch == "poly" and design.code_kind == "learnt":
            return heads.attend_with_codes(outputs, self.codes.float()), None
        if design.arch == "poly":
            return heads.choose_outputs(outputs, design.code_kind, design.codes)
        vectors = heads.reduce(outputs, design.reduction, design.reduction_tokens)
        return (vectors @ self.weight.float() if design.arch == "cross" else vectors[:, None]), None


class RankingModel(nn.Module):
    def __init__(self, design: Design, towers: list[Any], code_range: float = 1.0) -> None:
        """`towers` are transformers' models, in the order of `design.tower_names`."""
        super().__init__()
        self.design = design
        for tower in towers:
            use_own_kernels(tower)
        self.towers = nn.ModuleDict(dict(zip(design.tower_names, towers, strict=True)))
        self.width: int = towers[0].config.hidden_size
        self.head = Head(design, self.width, code_range)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _outputs(self, tower: int, packed: Packed) -> heads.Outputs:
        rows = encode(self.towers[self.design.tower_names[tower]], packed)
        return heads.Outputs.of(rows.float() * self.design.output_scale, packed)

    def context_side(self, packed: Packed) -> tuple[Tensor, Tensor | None]:
        """The fields of `ContextVectors`; or, of a cross-encoder's pairs, their scores."""
        vectors, counts = self.head(self._outputs(0, packed))
        return vectors, counts

    def candidate_side(self, packed: Packed) -> Tensor:
        return heads.reduce(self._outputs(-1, packed), self.design.reduction, self.design.reduction_tokens)

    def forward(self, contexts: Packed, candidates: Packed | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Both sides in one call, since DeepSpeed expects one forward pass for each backward pass."""
        return *self.context_side(contexts), None if candidates is None else self.candidate_side(candidates)

    def _chunks(self, texts: Texts, tokens: int | None) -> Iterator[tuple[Ints, Packed]]:
        count = chunks_needed(int(texts.lengths.sum()), tokens or INFERENCE_TOKENS.get(self.device.type, 2048))
        for rows in filter(len, split_by_length(texts.lengths, max(1, count))):
            yield rows, pack(texts.take(rows), self.device)

    def _in_order(self, chunks: list[tuple[Ints, Tensor]]) -> Tensor:
        order = np.concatenate([rows for rows, _ in chunks]).argsort()
        return torch.cat([values for _, values in chunks])[to_device(order, self.device)]

    @torch.no_grad()
    def encode_contexts(self, texts: Texts, tokens: int | None = None) -> ContextVectors:
        chunks = [(rows, *self.context_side(packed)) for rows, packed in self._chunks(texts, tokens)]
        counts = [(rows, own) for rows, _, own in chunks if own is not None]
        vectors = self._in_order([(rows, own) for rows, own, _ in chunks])
        return ContextVectors(vectors, self._in_order(counts) if counts else None)

    @torch.no_grad()
    def encode_candidates(self, texts: Texts, tokens: int | None = None) -> Tensor:
        """[candidates, width]"""
        chunks = [(rows, self.candidate_side(packed)) for rows, packed in self._chunks(texts, tokens)]
        return self._in_order(chunks) if chunks else torch.zeros(0, self.width, device=self.device)

    def score_pairs(self, pairs: Texts, tokens: int | None = None) -> Tensor:
        return self.encode_contexts(pairs, tokens).vectors
