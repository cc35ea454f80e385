"""The global batch's gradient, for any number of ranks and any micro-batch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from finetune.model.heads.head import ContextVectors, Dual
from finetune.model.texts import Texts
from finetune.model.towers import DualEncoder, pack
from finetune.model.vectors import TokenVectors
from finetune.objectives.faq import FaqBatch, neighbourhood_loss
from finetune.objectives.objective import CrossBatch, DualBatch
from finetune.ragged import Ragged
from polyenc_core.arrays import Ints
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.gradient_cache import (
    Differentiate,
    Encoded,
    Side,
    Sums,
    cached_backward,
    cross_entropy,
    in_batch_loss,
)
from pretrain.engine.zero.engine import Engine
from pretrain.model.packing import Packed, chunks_needed, to_device

Batch = DualBatch | FaqBatch | CrossBatch


def filler(lengths: list[int]) -> Texts:
    """Texts without meaning, for a rank with nothing to do and for measuring memory."""
    return Texts(Ragged.of(np.zeros(sum(lengths), np.int32), lengths))


def _side(texts: Texts, engine: Engine, per_token: bool = False) -> Side:
    def inputs(rows: Ints) -> Packed:
        return pack(texts.take(rows) if len(rows) else filler([2]), engine.ranks.device)

    return Side(texts.lengths, inputs, per_token, bool(engine.module.is_padded))


def _loss_by_text_vectors(scoring: Dual, batch: DualBatch, batch_size: int, ranks: Ranks) -> Differentiate:
    def score(contexts: Encoded, candidates: Tensor) -> Tensor:
        return scoring.scores(ContextVectors(*contexts), candidates)

    targets, excluded = (to_device(array, ranks.device) for array in (batch.targets, batch.excluded))
    first, total = batch.first_candidate, excluded.shape[1]
    return in_batch_loss(ranks, score, batch_size, first, total, targets, lambda rows: excluded[rows])


def _loss_by_token_vectors(scoring: Dual, batch: DualBatch, batch_size: int, ranks: Ranks) -> Differentiate:
    """Ranks exchange their candidates' tokens end to end, and so first their lengths."""
    targets, excluded = (to_device(array, ranks.device) for array in (batch.targets, batch.excluded))
    lengths = np.concatenate(ranks.gather(batch.candidates.lengths))

    def score(contexts: Encoded, candidates: Tensor) -> Tensor:
        return scoring.scores(ContextVectors(*contexts), TokenVectors.of(candidates, lengths))

    first, total = int(lengths[: batch.first_candidate].sum()), int(lengths.sum())
    loss = in_batch_loss(ranks, score, batch_size, first, total, targets, lambda rows: excluded[rows])

    def differentiate(sides: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
        (tokens,), candidates = sides
        padded, counts = TokenVectors.of(tokens.requires_grad_(), batch.contexts.lengths).padded()
        (by_padded, by_candidates), sums = loss([[padded.detach(), counts], candidates])
        return (*torch.autograd.grad(padded, tokens, by_padded), by_candidates), sums

    return differentiate


def dual_gradient(engine: Engine, batch: DualBatch, batch_size: int, passes: int) -> Sums:
    """The other candidates of the global batch are the negatives."""
    assert isinstance(engine.module, DualEncoder)
    scoring = engine.module.scoring
    loss = _loss_by_token_vectors if scoring.per_token else _loss_by_text_vectors
    sides = [_side(texts, engine, scoring.per_token) for texts in (batch.contexts, batch.candidates)]
    return cached_backward(engine, sides, passes, loss(scoring, batch, batch_size, engine.ranks))


def _loss_by_example(sizes: Ints, batch_size: int, sides: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
    ((scores,),) = sides
    if not len(sizes):
        return [scores], Sums(*scores.new_zeros(2))
    table = nn.utils.rnn.pad_sequence(list(scores.requires_grad_().split(sizes.tolist())), True, -torch.inf)
    sums = cross_entropy(table, torch.zeros(len(sizes), dtype=torch.long, device=scores.device))
    return torch.autograd.grad(sums.loss / batch_size, scores), sums


def _whole_examples(batch: CrossBatch, limit: int) -> list[list[int]]:
    """Groups that each fit one pass, those of the longest examples first. One that alone does not fit stands alone."""
    tokens = batch.example_tokens
    groups: list[list[int]] = []
    room = 0
    for example in tokens.argsort(kind="stable").tolist():
        if tokens[example] > room:
            groups.append([])
            room = limit
        groups[-1].append(example)
        room -= tokens[example]
    return groups[::-1]


def cross_gradient(engine: Engine, batch: CrossBatch, batch_size: int, passes: list[int]) -> Sums:
    """Examples do not depend on each other, so only one that overflows a micro-batch needs caching."""
    sizes, groups = np.diff(batch.bounds), _whole_examples(batch, engine.micro_batch_tokens)
    sums = Sums(*torch.zeros(2, device=engine.ranks.device))
    for number, count in enumerate(passes):
        examples = groups[number] if number < len(groups) else []
        pairs = _side(batch.pairs_of(examples), engine)
        loss = partial(_loss_by_example, sizes[examples], batch_size)
        sums = sums.plus(cached_backward(engine, [pairs], count, loss, sum(passes[:number]), number == len(passes) - 1))
    return sums


def passes_needed(batch: Batch, limit: int, padded: bool) -> list[int]:
    """For each group of examples that is differentiated together."""
    if not isinstance(batch, CrossBatch):
        return [chunks_needed([batch.contexts.lengths, batch.candidates.lengths], limit, padded)]
    return [chunks_needed([batch.pairs_of(group).lengths], limit, padded) for group in _whole_examples(batch, limit)]


def accumulate_gradient(engine: Engine, batch: Batch, batch_size: int, passes: list[int]) -> Sums:
    """`passes` has, for each group, the most that any rank needs."""
    if isinstance(batch, DualBatch):
        return dual_gradient(engine, batch, batch_size, passes[0])
    if isinstance(batch, FaqBatch):
        sides = [_side(batch.contexts, engine), _side(batch.candidates, engine)]
        return cached_backward(engine, sides, passes[0], partial(neighbourhood_loss, batch, engine.ranks))
    return cross_gradient(engine, batch, batch_size, passes)
