"""A cross-encoder's objective: each context must pick its response among its own few negatives."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from finetune.objectives.objective import Batch, Objective, Step, TrainingSet, local_loss
from finetune.objectives.sampling import DRAWN_NEGATIVES, NegativeKeys, draw_examples, local_part
from finetune.ragged import Ragged, side_by_side
from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive
from polyenc_core.settings import setting

if TYPE_CHECKING:
    from pretrain.engine.gradient_cache import Encoded, Sums


class DrawnNegativeKeys(NegativeKeys):
    heading = NegativeKeys.heading

    drawn_negatives: int = setting(15, "A cross-encoder draws this many where none are supplied.", ge=1)


def _with_drawn_negatives(data: TrainingSet, rows: Ints, supplied: Ragged, keys: Keys, count: int) -> Ragged:
    """Examples that have only their right answer get others' responses; but a right answer is never a negative."""
    responses, lacks = data.examples.responses, supplied.lengths == 1
    # More are drawn than needed, since some turn out to be the right answer.
    draws = below(derive(keys[lacks, None], np.arange(4 * count)), len(responses.values))
    candidates = side_by_side([supplied, Ragged.of(responses.values[draws.ravel()], 4 * count * lacks)], len(rows))
    candidate_keys, right_keys = (
        derive(data.text_format.candidate_keys(data.tokens, texts.values), texts.row_of_value)
        for texts in (candidates, responses.take(rows))
    )
    candidates = candidates.where(~np.isin(candidate_keys, right_keys) | (candidates.position_of_value == 0))
    return candidates.where(~lacks[candidates.row_of_value] | (candidates.position_of_value <= count))


def _batch(data: TrainingSet, config: DrawnNegativeKeys, step: int, rank: int, ranks: int) -> Batch:
    """Each example's pairs stand together, the right one first. The labels are their bounds."""
    drawn, local = draw_examples(data, config, step), local_part(config.global_batch_size, rank, ranks)
    rows, keys = drawn.rows[local], derive(drawn.keys[local], DRAWN_NEGATIVES)
    candidates = _with_drawn_negatives(data, rows, drawn.candidates.take(local), keys, config.drawn_negatives)
    pairs = data.text_format.pairs(data.tokens, data.examples.contexts.take(rows), candidates)
    return Batch([pairs], len(rows), candidates.bounds)


def _parts(batch: Batch, limit: int) -> list[Batch]:
    """Whole examples that fit one pass together, the longest first. Only one that overflows alone needs caching."""
    (pairs,), bounds, room = batch.sides, batch.labels, 0
    tokens, groups = np.diff(pairs.tokens.bounds[bounds]), list[list[int]]()
    for example in tokens.argsort(kind="stable").tolist():
        if tokens[example] > room:
            groups.append([])
            room = limit
        groups[-1].append(example)
        room -= tokens[example]
    chosen = (Ragged(np.arange(len(pairs)), bounds).take(np.array(group)) for group in reversed(groups))
    return [Batch([pairs.take(rows.values)], len(rows), rows.bounds) for rows in chosen]


def _sums(_: Step, batch: Batch, encoded: list[Encoded]) -> Sums:
    """L = -log softmax_1(s(ctxt, cand_1), ..., s(ctxt, cand_n))"""
    import torch

    from pretrain.engine.gradient_cache import cross_entropy

    ((scores,),) = encoded
    table = torch.nn.utils.rnn.pad_sequence(list(scores.split(np.diff(batch.labels).tolist())), True, -torch.inf)
    return cross_entropy(table, torch.zeros(batch.examples, dtype=torch.long, device=scores.device))


OBJECTIVE = Objective(
    _batch,
    local_loss(_sums),
    trains=lambda head: head.reads_pairs,
    keys=DrawnNegativeKeys,
    defaults={"global_batch_size": 16, "hard_negatives": 15, "valid_examples": 500},
    suits=lambda _, head, __: head.reads_pairs,
    parts=_parts,
    negatives=lambda config, supplied: config.used_negatives(supplied) or config.drawn_negatives,
)
