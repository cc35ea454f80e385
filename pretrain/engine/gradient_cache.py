"""Gradient caching (Gao et al. 2021), for a loss that needs the outputs of a whole batch, such as in-batch negatives.

The loss is differentiated by the module's outputs first, and those gradients then go back through the module. Where the
outputs do not fit in one pass with their graph, they are computed without one and replayed with the same dropout.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from polyenc_core.arrays import Ints
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.zero.engine import Engine
from pretrain.model.packing import split_by_length, to_device, token_indices

# The most products between context vectors and candidates that the loss holds at once.
_LOSS_FLOATS = 2**25
# What the module returns for a side: tensors with a row for each text, or each token. Only the first has a gradient.
Encoded = Sequence[Tensor]


class Side(NamedTuple):
    """The texts behind one argument of the module, such as the contexts."""

    lengths: Ints
    # The argument for the texts at these indices. For none it is a filler: ZeRO needs the same passes on every rank.
    inputs: Callable[[Ints], Any]
    # Whether the module returns a row for each token.
    per_token: bool = False
    # Whether it pads the texts of a pass to their longest.
    is_padded: bool = False

    def output_rows(self, texts: Ints) -> Ints:
        return token_indices(self.lengths, texts) if self.per_token else texts


class Sums(NamedTuple):
    """Over a rank's examples."""

    loss: Tensor
    hits: Tensor
    each: Tensor | None = None  # The examples' losses, without a graph.

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self.loss + other.loss.detach(), self.hits + other.hits)


# From each side's outputs: the loss's gradient by each side's first tensor.
Differentiate = Callable[[list[Encoded]], tuple[Sequence[Tensor], Sums]]
# One forward pass, from each side's argument: each side's outputs, and losses that need no other chunk, such as MLM.
Forward = Callable[..., tuple[Sequence[Encoded], list[Tensor]]]


def cross_entropy(scores: Tensor, targets: Tensor) -> Sums:
    """A tie for the best score is a coin toss."""
    is_best = scores.detach() == scores.detach().amax(1, keepdim=True)
    hits = is_best.gather(1, targets[:, None])[:, 0] / is_best.sum(1)
    losses = nn.functional.cross_entropy(scores, targets, reduction="none")
    return Sums(losses.sum(), hits.sum(), losses.detach())


def in_order(outputs: Sequence[Encoded], chunks: list[Ints], device: torch.device) -> Encoded:
    """A side's chunks put together again, without the fillers."""
    order = to_device(np.concatenate(chunks).argsort(), device)
    real = ([tensor.detach()[: len(rows)] for tensor in encoded] for encoded, rows in zip(outputs, chunks, strict=True))
    return [torch.cat(parts)[order] for parts in zip(*real, strict=True)]


def cached_backward(
    engine: Engine, sides: Sequence[Side], passes: int, differentiate: Differentiate,
    first_pass: int = 0, ends_step: bool = True,
    encode: Callable[..., Sequence[Encoded]] | None = None, forward: Forward | None = None,
) -> Sums:  # fmt: skip
    """Add a loss's gradient to the engine's. Every rank must give the same number of `passes`.

    `encode` is a pass without a graph, and `forward` one with it. By default both are the module's own.
    """
    device, chunks = engine.ranks.device, [split_by_length(side.lengths, passes, side.is_padded) for side in sides]
    rows = [list(map(side.output_rows, side_chunks)) for side, side_chunks in zip(sides, chunks, strict=True)]
    forward = forward or (lambda *arguments: (engine.forward(*arguments), []))

    def inputs(chunk: int) -> list[Any]:
        engine.seed_dropout(first_pass + chunk)
        return [side.inputs(side_chunks[chunk]) for side, side_chunks in zip(sides, chunks, strict=True)]

    with torch.no_grad():
        cached = [(encode or engine.forward)(*inputs(chunk)) for chunk in range(passes - 1)]
    outputs, losses = forward(*inputs(passes - 1))  # The last keeps its graph, and so runs only once.
    by_side = zip(zip(*cached, outputs, strict=True), rows, strict=True)
    gradients, sums = differentiate([in_order(side, side_rows, device) for side, side_rows in by_side])
    for chunk in reversed(range(passes)):
        if chunk < passes - 1:
            outputs, losses = forward(*inputs(chunk))
        # By the weights, these products have the gradient of this chunk's part of the loss.
        first, *others = (
            (encoded[0][: len(side_rows[chunk])] * gradient[to_device(side_rows[chunk], device)]).sum()
            for encoded, side_rows, gradient in zip(outputs, rows, gradients, strict=True)
        )
        engine.backward(sum([*others, *losses], first), last=ends_step and chunk == 0)
    return sums


def _summed_over_ranks(tensor: Tensor, ranks: Ranks) -> Tensor:
    if ranks.size > 1:
        dist.all_reduce(tensor)
    return tensor


def joined_over_ranks(local: Tensor, first: int, total: int, ranks: Ranks) -> Tensor:
    """All ranks' `total` rows, of which this rank's start at `first`. Their numbers may differ, so it is a sum."""
    everyone = local.new_zeros(total, *local.shape[1:])
    everyone[first : first + len(local)] = local
    return _summed_over_ranks(everyone, ranks)


def in_batch_loss(
    ranks: Ranks, score: Callable[[Encoded, Tensor], Tensor], batch_size: int,
    first_candidate: int, all_candidates: int, targets: Tensor, excluded: Callable[[slice], Tensor],
) -> Differentiate:  # fmt: skip
    """Cross-entropy of this rank's contexts against the candidates of all ranks, divided by the global `batch_size`.

    The sides are contexts and candidates, and `score` gives [contexts, candidates]. `first_candidate` (this rank's) and
    `targets` are indices among `all_candidates`. For some of the contexts, `excluded` gives [those, all candidates],
    which is true where a candidate is no negative. If candidates have several rows, `first_candidate` and
    `all_candidates` count those.
    """

    def differentiate(sides: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
        (contexts, *extras), (candidates,) = sides
        local = slice(first_candidate, first_candidate + len(candidates))
        everyone = joined_over_ranks(candidates, first_candidate, all_candidates, ranks).requires_grad_()
        context_grad, candidate_grad = torch.zeros_like(contexts), torch.zeros_like(everyone)
        sums, each = Sums(*contexts.new_zeros(2)), [contexts.new_zeros(0)]
        size = max(1, _LOSS_FLOATS // max(1, contexts.shape[1:-1].numel() * everyone.shape[:-1].numel()))
        for rows in (slice(start, start + size) for start in range(0, len(contexts), size)):
            block = contexts[rows].requires_grad_()
            scores = score([block, *(extra[rows] for extra in extras)], everyone)
            part = cross_entropy(scores.masked_fill(excluded(rows), -torch.inf), targets[rows])
            context_grad[rows], block_grad = torch.autograd.grad(part.loss / batch_size, (block, everyone))
            candidate_grad += block_grad
            sums = sums.plus(part)
            each.append(torch.as_tensor(part.each))
        return (context_grad, _summed_over_ranks(candidate_grad, ranks)[local]), sums._replace(each=torch.cat(each))

    return differentiate
