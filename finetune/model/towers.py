"""The dual encoder and the cross-encoder: Hugging Face towers under a head."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from finetune.model.head_config import HeadConfig, InferencePrecision
from finetune.model.heads.head import ContextVectors, Cross, Dual, HeadOptions, Weights
from finetune.model.heads.turns import prior_weights
from finetune.model.outputs import Outputs
from finetune.model.texts import TextFormat, Texts, Tokens
from finetune.model.vectors import CandidateVectors
from finetune.ragged import Ragged, slices
from polyenc_core.arrays import Ints
from polyenc_core.console import warn
from pretrain.model.encoder import encode, pack_layers, runs_padded, use_cpu_kernels
from pretrain.model.packing import Packed, chunks_needed, split_by_length, to_device, token_indices

# Tokens in one pass without gradients. On a CPU, larger ones fall out of the cache.
INFERENCE_TOKENS = {"cpu": 2048, "cuda": 32_768}
PAIRS_AT_ONCE = 1024


def pack(texts: Texts, device: torch.device) -> Packed:
    return Packed.of(texts.tokens.values, texts.segments, texts.lengths, device)


def _without_padding(vectors: Tensor, packed: Packed) -> Tensor:
    """[texts, longest, width] to [tokens, width]."""
    return vectors.flatten(0, 1).index_select(0, packed.text_of_token * vectors.shape[1] + packed.positions)


def _weighted_turns(vectors: Tensor, counts: Ints, weights: NDArray[np.float32]) -> Tensor:
    """[turns, 1, width] to [contexts, 1, width]. `weights` start with that of a context's last turn."""
    back = np.arange(len(weights))
    rows = counts.cumsum()[:, None] - 1 - np.minimum(back, counts[:, None] - 1)
    turns: Tensor = vectors[:, 0].index_select(0, to_device(rows.ravel(), vectors.device)).unflatten(0, rows.shape)
    return (to_device(weights * (back < counts[:, None]), vectors.device)[:, :, None] * turns).sum(1, keepdim=True)


class HeadWeights(nn.Module):
    """They are used inside a forward pass of this module, which is where ZeRO-3 makes them whole."""

    def forward(self, use: Callable[[Outputs, HeadOptions, Weights], Any], outputs: Outputs, config: HeadConfig) -> Any:
        return use(outputs, config, lambda name: self.get_parameter(name).float())


class RankingModel(nn.Module):
    """What both encoders share. `towers` are transformers' models, in the order of `config.tower_names`."""

    def __init__(self, config: HeadConfig, towers: list[Any], code_range: float = 1.0) -> None:
        super().__init__()
        self.config, self.text_format, self.scoring = config, config.text_format, config.head.scoring
        for tower in towers:
            pack_layers(tower)
        self.towers = nn.ModuleDict(dict(zip(config.tower_names, towers, strict=True)))
        self.is_padded = runs_padded(towers[0].config)
        self.head = HeadWeights()
        for name, value in config.head.initial_weights(config, towers[0].config.hidden_size, code_range).items():
            self.head.register_parameter(name, nn.Parameter(value))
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

    def encode_candidates(self, tokens: Tokens, rows: Ints, batch_tokens: int | None = None) -> CandidateVectors:
        """What can be computed before a context is known, which is nothing unless it is a dual encoder."""
        return CandidateVectors(torch.zeros(len(rows), 0, device=self.device))

    def _run(self, tower: int, packed: Packed, head: Callable[[Outputs, HeadOptions, Weights], Any]) -> Any:
        rows = encode(self.towers[self.config.tower_names[tower]], packed).float() * self.config.output_scale
        return self.head(head, Outputs(rows, packed, packed.starts, packed.bounds.diff().long()), self.config)

    @torch.no_grad()
    def _encode(self, side: Callable[[Packed], Sequence[Tensor]], texts: Texts, tokens: int | None) -> list[Tensor]:
        """The results of `side`, in the order of the texts. A pass takes about `tokens` tokens."""
        device, fallback = self.device, self._fp32_towers
        count = chunks_needed([texts.lengths], tokens or INFERENCE_TOKENS.get(device.type, 2048), self.is_padded)
        chunks = [rows for rows in split_by_length(texts.lengths, max(1, count), self.is_padded) if len(rows)]
        passes = [side(pack(texts.take(rows), device)) for rows in chunks]
        rows = np.concatenate(chunks)
        order = to_device(
            (token_indices(texts.lengths, rows) if self.config.head.per_token else rows).argsort(), device
        )
        results = [torch.cat(parts)[order] for parts in zip(*passes, strict=True)]
        if fallback and not results[0].isfinite().all():
            warn("The model overflows in fp16, so it runs in fp32 from here on. Results are right, but slower.")
            self.towers = copy.deepcopy(fallback[0]).to(device)  # In one step, since other threads may be using them.
            self._fp32_towers = ()
            return self._encode(side, texts, tokens)
        return results


class DualEncoder(RankingModel):
    """Texts are given as rows of `tokens`: one for a candidate, and one for each turn of a context."""

    scoring: Dual

    def _context_side(self, packed: Packed) -> list[Tensor]:
        contexts = self._run(0, packed, self.scoring.context_vectors)
        if self.scoring.per_token:
            return [_without_padding(contexts.vectors, packed)]
        return [field for field in contexts if field is not None]

    def _candidate_side(self, packed: Packed) -> list[Tensor]:
        vectors = self._run(-1, packed, self.scoring.candidate_vectors)
        return [_without_padding(vectors, packed) if self.scoring.per_token else vectors]

    def forward(self, contexts: Packed, candidates: Packed) -> list[list[Tensor]]:
        """Both sides in one call, since DeepSpeed expects one forward pass for each backward pass."""
        return [self._context_side(contexts), self._candidate_side(candidates)]

    def as_contexts(
        self, outputs: Sequence[Tensor], texts: Texts, turn_weights: Sequence[float] = ()
    ) -> ContextVectors:
        """From what `forward` gives for these texts. A short context repeats its last token's vector."""
        if texts.turn_counts is not None:
            weights = turn_weights or prior_weights(self.text_format.turns or 1)
            return ContextVectors(_weighted_turns(outputs[0], texts.turn_counts, np.array(weights, np.float32)))
        if not self.scoring.per_token:
            return ContextVectors(*outputs)
        lengths = texts.lengths
        positions = np.minimum(np.arange(lengths.max(initial=1)), lengths[:, None] - 1)
        rows = to_device(((lengths.cumsum() - lengths)[:, None] + positions).ravel(), outputs[0].device)
        vectors = outputs[0].index_select(0, rows).unflatten(0, positions.shape)
        return ContextVectors(vectors, to_device(lengths, vectors.device))

    def as_candidates(self, rows: Tensor, lengths: Ints) -> CandidateVectors:
        return CandidateVectors.of(rows, lengths if self.scoring.per_token else None)

    def encode_contexts(
        self, tokens: Tokens, contexts: Ragged, batch_tokens: int | None = None, turn_weights: Sequence[float] = ()
    ) -> ContextVectors:
        texts = self.text_format.contexts(tokens, contexts)
        if texts.turn_counts is None:
            return self.as_contexts(self._encode(self._context_side, texts, batch_tokens), texts)
        # The contexts of one conversation share their turns.
        _, distinct, inverse = np.unique(texts.tokens.hashes(), return_index=True, return_inverse=True)
        (vectors,) = self._encode(self._context_side, texts.take(distinct), batch_tokens)
        return self.as_contexts([vectors[to_device(inverse, vectors.device)]], texts, turn_weights)

    def encode_candidates(self, tokens: Tokens, rows: Ints, batch_tokens: int | None = None) -> CandidateVectors:
        if not len(rows):
            return super().encode_candidates(tokens, rows)
        texts = self.text_format.candidates(tokens, rows)
        return self.as_candidates(self._encode(self._candidate_side, texts, batch_tokens)[0], texts.lengths)


class CrossEncoder(RankingModel):
    scoring: Cross

    def forward(self, pairs: Packed) -> list[list[Tensor]]:
        return [[self._run(0, pairs, self.scoring.scores)]]

    def score_pairs(
        self, tokens: Tokens, contexts: Ragged, candidates: Ragged, batch_tokens: int | None = None
    ) -> Tensor:
        """The scores of each context's candidates, end to end. Both are given as rows of `tokens`."""
        scores, context_of_pair = torch.zeros(len(candidates.values), device=self.device), candidates.row_of_value
        for block in slices(len(scores), PAIRS_AT_ONCE):
            rows, counts = np.unique(context_of_pair[block], return_counts=True)
            pairs = self.text_format.pairs(tokens, contexts.take(rows), Ragged.of(candidates.values[block], counts))
            scores[block] = self._encode(lambda packed: self.forward(packed)[0], pairs, batch_tokens)[0]
        return scores


Model = DualEncoder | CrossEncoder


def build_model(config: HeadConfig, towers: list[Any], code_range: float = 1.0) -> Model:
    return (CrossEncoder if config.head.reads_pairs else DualEncoder)(config, towers, code_range)


def cosine_encoder(tower: Any, text_format: TextFormat) -> DualEncoder:
    """Any encoder as a bi-encoder: the score is the cosine of two mean vectors."""
    return DualEncoder(HeadConfig.untrained("bi", "mean", text_format, normalize=True), [tower])
