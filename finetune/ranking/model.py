"""The bi-, poly- and cross-encoder as one module: stock towers under a small head."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from finetune.ragged import Ragged
from finetune.ranking import outputs as heads
from finetune.ranking.head_config import HeadConfig, InferencePrecision
from finetune.ranking.texts import Texts
from polyenc_core.console import warn
from pretrain.model.encoder import encode, pack_layers, use_cpu_kernels
from pretrain.model.packing import Packed, chunks_needed, split_by_length, to_device

# Tokens in one pass without gradients. On a CPU, larger ones fall out of the cache.
INFERENCE_TOKENS = {"cpu": 2048, "cuda": 32_768}
PAIRS_AT_ONCE = 1024


def pack(texts: Texts, device: torch.device) -> Packed:
    return Packed.of(texts.tokens.values, texts.segments, texts.lengths, device)


class ContextVectors(NamedTuple):
    vectors: Tensor  # [contexts, vectors, width]
    # [contexts], where a short context may have fewer vectors than the others.
    counts: Tensor | None

    def separate(self) -> list[Tensor]:
        """Each context's own vectors, [vectors, width]."""
        if self.counts is None:
            return list(self.vectors)
        return [own[:count] for own, count in zip(self.vectors, self.counts.tolist(), strict=True)]


class Head(nn.Module):
    """Its parameters are used inside its own forward pass, which is where ZeRO-3 makes them whole."""

    def __init__(self, head_config: HeadConfig, width: int, code_range: float) -> None:
        super().__init__()
        self.head_config = head_config
        if head_config.arch == "cross":
            # A bias would add the same to every candidate's score.
            self.weight = nn.Parameter(0.02 * torch.randn(width))
        elif head_config.arch == "poly" and head_config.code_kind == "learnt":
            self.codes = nn.Parameter(code_range * torch.rand(head_config.codes, width))

    def forward(self, outputs: heads.Outputs) -> tuple[Tensor, Tensor | None]:
        head_config = self.head_config
        if head_config.arch == "poly" and head_config.code_kind == "learnt":
            return heads.attend_with_codes(outputs, self.codes.float()), None
        if head_config.arch == "poly":
            return heads.choose_outputs(outputs, head_config.code_kind, head_config.codes)
        vectors = heads.reduce(outputs, head_config.reduction, head_config.reduction_tokens)
        return (vectors @ self.weight.float() if head_config.arch == "cross" else vectors[:, None]), None


class RankingModel(nn.Module):
    def __init__(self, head_config: HeadConfig, towers: list[Any], code_range: float = 1.0) -> None:
        """`towers` are transformers' models, in the order of `head_config.tower_names`."""
        super().__init__()
        self.head_config = head_config
        for tower in towers:
            pack_layers(tower)
        self.towers = nn.ModuleDict(dict(zip(head_config.tower_names, towers, strict=True)))
        self.width: int = towers[0].config.hidden_size
        self.head = Head(head_config, self.width, code_range)
        # While the towers run in fp16: the originals, on the CPU. In a tuple, they are no submodule.
        self._fp32_towers: tuple[nn.ModuleDict, ...] = ()

    def for_inference(
        self, device: torch.device, precision: InferencePrecision = "auto", cpu_kernels: bool = True
    ) -> Self:
        """Move it to `device`. The head, and so every score, stays in fp32.

        The towers take fp16 rather than bf16, whose rounding is eight times coarser and reorders close candidates.
        """
        self.eval().requires_grad_(False)
        if cpu_kernels:
            use_cpu_kernels(self)
        # Before Volta, GPUs have no tensor cores.
        if precision == "auto" and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7:
            self._fp32_towers, self.towers = (self.towers,), copy.deepcopy(self.towers)
            for parameter in self.towers.parameters():  # Not the buffers: rotary frequencies need fp32.
                parameter.data = parameter.data.half()
        return self.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _outputs(self, tower: int, packed: Packed) -> heads.Outputs:
        rows = encode(self.towers[self.head_config.tower_names[tower]], packed)
        return heads.Outputs.of(rows.float() * self.head_config.output_scale, packed)

    def context_side(self, packed: Packed) -> tuple[Tensor, Tensor | None]:
        """The fields of `ContextVectors`; or, of a cross-encoder's pairs, their scores."""
        vectors, counts = self.head(self._outputs(0, packed))
        return vectors, counts

    def candidate_side(self, packed: Packed) -> Tensor:
        return heads.reduce(self._outputs(-1, packed), self.head_config.reduction, self.head_config.reduction_tokens)

    def forward(self, contexts: Packed, candidates: Packed | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Both sides in one call, since DeepSpeed expects one forward pass for each backward pass."""
        return *self.context_side(contexts), None if candidates is None else self.candidate_side(candidates)

    @torch.no_grad()
    def _encode(self, side: Callable[[Packed], tuple[Any, ...]], texts: Texts, tokens: int | None) -> list[Any]:
        """The results of `side`, in the order of the texts. A pass takes about `tokens` tokens."""
        device, fallback = self.device, self._fp32_towers
        count = chunks_needed(int(texts.lengths.sum()), tokens or INFERENCE_TOKENS.get(device.type, 2048))
        chunks = [rows for rows in split_by_length(texts.lengths, max(1, count)) if len(rows)]
        passes = [side(pack(texts.take(rows), device)) for rows in chunks]
        order = to_device(np.concatenate(chunks).argsort(), device)
        results: list[Any] = [
            None if parts[0] is None else torch.cat(parts)[order] for parts in zip(*passes, strict=True)
        ]
        if fallback and not results[0].isfinite().all():
            warn("The model overflows in fp16, so it runs in fp32 from here on. Results are right, but slower.")
            self.towers = copy.deepcopy(fallback[0]).to(device)  # In one step, since other threads may be using them.
            self._fp32_towers = ()
            return self._encode(side, texts, tokens)
        return results

    def encode_contexts(self, texts: Texts, tokens: int | None = None) -> ContextVectors:
        return ContextVectors(*self._encode(self.context_side, texts, tokens))

    def encode_candidates(self, texts: Texts, tokens: int | None = None) -> Tensor:
        """[candidates, width]"""
        if not len(texts):
            return torch.zeros(0, self.width, device=self.device)
        vectors: Tensor = self._encode(lambda packed: (self.candidate_side(packed),), texts, tokens)[0]
        return vectors

    def score_pairs(
        self, tokens: Ragged, contexts: Ragged, candidates: Ragged, batch_tokens: int | None = None
    ) -> Tensor:
        """A cross-encoder's scores of each context's own candidates, end to end. Both are given as rows of `tokens`."""
        scores, context_of_pair = torch.zeros(len(candidates.values), device=self.device), candidates.row_of_value
        for block in (slice(start, start + PAIRS_AT_ONCE) for start in range(0, len(scores), PAIRS_AT_ONCE)):
            rows, counts = np.unique(context_of_pair[block], return_counts=True)
            pairs = self.head_config.text_format.pairs(
                tokens, contexts.take(rows), Ragged.of(candidates.values[block], counts)
            )
            scores[block] = self.encode_contexts(pairs, batch_tokens).vectors
        return scores
