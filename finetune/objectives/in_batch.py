"""In-batch negatives: each context must pick its response among the candidates of the whole global batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.keys import Facts
from finetune.model.heads.head import ContextVectors
from finetune.objectives.objective import Batch, Objective, Step, TrainingSet
from finetune.objectives.sampling import NegativeKeys, draw_examples, local_part
from polyenc_core.arrays import Ints
from polyenc_core.draws import derive
from polyenc_core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from pretrain.engine.gradient_cache import Encoded, Sums


class Labels(NamedTuple):
    # Where this rank's candidates stand among all.
    first_candidate: int
    targets: Ints  # [contexts]
    # [contexts, all candidates]: other copies of a right answer.
    excluded: NDArray[np.bool_]


def _batch(data: TrainingSet, config: NegativeKeys, step: int, rank: int, ranks: int) -> Batch:
    text_format, (rows, candidates, _) = data.text_format, draw_examples(data, config, step)
    local, contexts = local_part(len(rows), rank, ranks), data.examples.contexts.take(rows)
    # A candidate is no negative for a context to which any example of the batch gives it as an answer.
    responses, hashes = data.examples.responses.take(rows), contexts.hashes()
    right = derive(hashes[responses.row_of_value], text_format.candidate_keys(data.tokens, responses.values))
    keys, targets = text_format.candidate_keys(data.tokens, candidates.values), candidates.bounds[local]
    excluded = np.isin(derive(hashes[local, None], keys[None]), right)
    excluded[np.arange(len(local)), targets] = False
    sides = [
        text_format.contexts(data.tokens, contexts.take(local)),
        text_format.candidates(data.tokens, candidates.take(local).values),
    ]
    return Batch(sides, len(local), Labels(int(targets[:1].sum()), targets, excluded))


def _loss(step: Step, batch: Batch, encoded: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
    """L_i = -log softmax_i(s(ctxt_i, cand_1), ..., s(ctxt_i, cand_n)), over the candidates of all ranks."""
    import torch

    from pretrain.engine.gradient_cache import in_batch_loss
    from pretrain.model.packing import to_device

    model, config, ranks = step
    first, total, lengths = batch.labels.first_candidate, batch.labels.excluded.shape[1], batch.sides[1].lengths
    if model.scoring.per_token:  # Ranks exchange their candidates' tokens end to end, and so first their lengths.
        lengths = np.concatenate(ranks.gather(lengths))
        first, total = int(lengths[:first].sum()), int(lengths.sum())

    def score(contexts: Encoded, candidates: Tensor) -> Any:
        return model.scoring.score(ContextVectors(*contexts), model.as_candidates(candidates, lengths))

    targets, excluded = (to_device(array, ranks.device) for array in batch.labels[1:])
    loss = in_batch_loss(ranks, score, config.global_batch_size, first, total, targets, lambda rows: excluded[rows])
    outputs = encoded[0][0].requires_grad_()
    vectors, counts = model.as_contexts(encoded[0], batch.sides[0])
    (context_grad, candidate_grad), sums = loss([[vectors.detach(), *[counts] * (counts is not None)], encoded[1]])
    return (*torch.autograd.grad(vectors, outputs, context_grad), candidate_grad), sums


def _check(config: NegativeKeys, facts: Facts) -> None:
    if config.global_batch_size == 1 and not config.used_negatives(facts.shape.has_negatives):
        cause = "hard_negatives is 0" if facts.shape.has_negatives else f"{config.train} supplies none"
        raise UserError(f"A batch of one example has no negatives to learn from: {cause}. Raise --global-batch-size.")


OBJECTIVE = Objective(
    _batch,
    _loss,
    trains=lambda head: not head.reads_pairs,
    keys=NegativeKeys,
    suits=lambda _, head, __: not head.reads_pairs,
    check=_check,
    negatives=NegativeKeys.used_negatives,
)
