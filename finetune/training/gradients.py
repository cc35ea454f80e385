"""The global batch's gradient, for any number of ranks and any micro-batch.

The loss is differentiated by the towers' outputs first, and those gradients then go back through the towers. Where the
outputs do not fit in one pass with their graph, they are computed without one and replayed with the same dropout:
gradient caching (Gao et al. 2021).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from finetune.ragged import Ragged
from finetune.ranking.model import pack
from finetune.ranking.outputs import poly_scores
from finetune.ranking.texts import Texts
from finetune.training.batches import CrossBatch, DualBatch
from polyenc_core.arrays import Ints
from pretrain.engine.zero.engine import Engine
from pretrain.model.packing import Packed, chunks_needed, split_by_length, to_device
from shards.blocks import concatenated_ranges

# The most products between context vectors and candidates that the loss holds at once.
_LOSS_FLOATS = 2**25
# Given the outputs of both sides, it returns the gradient of each, and the summed loss and right answers.
Differentiate = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor | None, Tensor]]


def filler(lengths: list[int]) -> Texts:
    """Texts without meaning, for a rank with nothing to do and for measuring memory."""
    return Texts(Ragged.of(np.zeros(sum(lengths), np.int32), lengths))


@dataclass(frozen=True)
class _Side:
    """Texts in chunks. An empty chunk runs on a filler, since ZeRO needs the same passes on every rank."""

    texts: Texts
    chunks: list[Ints]
    device: torch.device

    def packed(self, chunk: int) -> Packed:
        return pack(self.texts.take(self.chunks[chunk]) if len(self.chunks[chunk]) else filler([2]), self.device)

    def in_order(self, outputs: list[Tensor]) -> Tensor:
        real = torch.cat([output.detach()[: len(rows)] for output, rows in zip(outputs, self.chunks, strict=True)])
        return real[to_device(np.concatenate(self.chunks).argsort(), self.device)]

    def surrogate(self, chunk: int, output: Tensor, gradient: Tensor) -> Tensor:
        """Its gradient by the weights is this chunk's part of the loss's."""
        rows = self.chunks[chunk]
        return (output[: len(rows)] * gradient[to_device(rows, self.device)]).sum()


def _backpropagate(
    engine: Engine, contexts: Texts, candidates: Texts | None, count: int, differentiate: Differentiate,
    first_chunk: int = 0, ends_step: bool = True,
) -> Tensor:  # fmt: skip
    device = engine.ranks.device
    left = _Side(contexts, split_by_length(contexts.lengths, count), device)
    right = None if candidates is None else _Side(candidates, split_by_length(candidates.lengths, count), device)

    def forward(chunk: int) -> tuple[Tensor, Tensor, Tensor]:
        engine.seed_dropout(first_chunk + chunk)
        vectors, counts, others = engine.forward(left.packed(chunk), right and right.packed(chunk))
        return vectors, counts, others

    with torch.no_grad():
        outputs = [forward(chunk) for chunk in range(count - 1)]
    outputs.append(forward(count - 1))  # The last keeps its graph, and so runs only once.
    vectors, counts, others = map(list, zip(*outputs, strict=True))
    left_gradient, right_gradient, sums = differentiate(
        left.in_order(vectors),
        None if counts[0] is None else left.in_order(counts),
        right.in_order(others) if right else None,
    )
    for chunk in reversed(range(count)):
        own, _, other = outputs.pop() if chunk == count - 1 else forward(chunk)
        surrogate = left.surrogate(chunk, own, left_gradient)
        if right is not None and right_gradient is not None:
            surrogate = surrogate + right.surrogate(chunk, other, right_gradient)
        engine.backward(surrogate, last=ends_step and chunk == 0)
    return sums


def _summed_over_ranks(tensor: Tensor, engine: Engine) -> Tensor:
    if engine.ranks.size > 1:
        dist.all_reduce(tensor)
    return tensor


def _loss_and_hits(scores: Tensor, targets: Tensor) -> Tensor:
    """A tie for the first place is a coin toss."""
    is_best = scores.detach() == scores.detach().amax(1, keepdim=True)
    hits = is_best.gather(1, targets[:, None])[:, 0] / is_best.sum(1)
    return torch.stack([nn.functional.cross_entropy(scores, targets, reduction="sum"), hits.sum()])


def dual_passes(batch: DualBatch, limit: int) -> list[int]:
    return [chunks_needed(int(batch.contexts.lengths.sum() + batch.candidates.lengths.sum()), limit)]


def dual_gradient(engine: Engine, batch: DualBatch, batch_size: int, passes: list[int]) -> Tensor:
    """Cross-entropy with all ranks' candidates as negatives. Returns this rank's summed loss and right answers."""
    device = engine.ranks.device
    own = slice(batch.first_candidate, batch.first_candidate + len(batch.candidates))
    targets, excluded = to_device(batch.targets, device), to_device(batch.excluded, device)

    def differentiate(
        contexts: Tensor, counts: Tensor | None, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert candidates is not None
        everyone = candidates.new_zeros(excluded.shape[1], candidates.shape[1])
        everyone[own] = candidates
        everyone = _summed_over_ranks(everyone, engine).requires_grad_()
        by_contexts, by_candidates, sums = torch.zeros_like(contexts), torch.zeros_like(everyone), contexts.new_zeros(2)
        size = max(1, _LOSS_FLOATS // (contexts.shape[1] * len(everyone)))
        for rows in (slice(start, start + size) for start in range(0, len(contexts), size)):
            block = contexts[rows].requires_grad_()
            scores = poly_scores(block, None if counts is None else counts[rows], everyone)
            part = _loss_and_hits(scores.masked_fill(excluded[rows], -torch.inf), targets[rows])
            by_contexts[rows], by_everyone = torch.autograd.grad(part[0] / batch_size, (block, everyone))
            by_candidates += by_everyone
            sums += part.detach()
        return by_contexts, _summed_over_ranks(by_candidates, engine)[own], sums

    return _backpropagate(engine, batch.contexts, batch.candidates, passes[0], differentiate)


def _cross_entropy_by_example(sizes: Ints, batch_size: int) -> Differentiate:
    def differentiate(scores: Tensor, *_: object) -> tuple[Tensor, None, Tensor]:
        if not len(sizes):
            return scores, None, scores.new_zeros(2)
        table = nn.utils.rnn.pad_sequence(list(scores.requires_grad_().split(sizes.tolist())), True, -torch.inf)
        sums = _loss_and_hits(table, torch.zeros(len(sizes), dtype=torch.long, device=scores.device))
        return torch.autograd.grad(sums[0] / batch_size, scores)[0], None, sums.detach()

    return differentiate


def _whole_examples(batch: CrossBatch, limit: int) -> list[list[int]]:
    """Groups that each fit one pass, those of the longest examples first. One that alone does not fit stands alone."""
    tokens = np.diff(batch.pairs.tokens.bounds[batch.bounds])
    groups: list[list[int]] = []
    room = 0
    for example in tokens.argsort(kind="stable").tolist():
        if tokens[example] > room:
            groups.append([])
            room = limit
        groups[-1].append(example)
        room -= tokens[example]
    return groups[::-1]


def cross_passes(batch: CrossBatch, limit: int) -> list[int]:
    """For each group of examples."""
    tokens = np.diff(batch.pairs.tokens.bounds[batch.bounds])
    return [chunks_needed(int(tokens[group].sum()), limit) for group in _whole_examples(batch, limit)]


def cross_gradient(engine: Engine, batch: CrossBatch, batch_size: int, passes: list[int]) -> Tensor:
    """Examples do not depend on each other, so only one that overflows a micro-batch needs caching."""
    sizes, groups = np.diff(batch.bounds), _whole_examples(batch, engine.micro_batch_tokens)
    sums = torch.zeros(2, device=engine.ranks.device)
    for number, count in enumerate(passes):
        examples = np.array(groups[number] if number < len(groups) else [], np.int64)
        pairs = batch.pairs.take(concatenated_ranges(batch.bounds[examples], sizes[examples]))
        differentiate = _cross_entropy_by_example(sizes[examples], batch_size)
        sums += _backpropagate(
            engine, pairs, None, count, differentiate, sum(passes[:number]), number == len(passes) - 1
        )
    return sums
