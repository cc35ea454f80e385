"""Scores for a task's examples: each context against its own candidates."""

from collections.abc import Iterator

import numpy as np
import torch

from finetune.data.evaluation_set import EvaluationSet
from finetune.evaluation.metrics import Floats
from finetune.model.towers import PAIRS_AT_ONCE, CrossEncoder, DualEncoder
from finetune.model.vectors import concatenate, from_host, select, to_host
from finetune.ragged import Ragged
from polyenc_core.arrays import Ints

# For each example: its row, its candidates and their scores.
Scored = Iterator[tuple[int, Ints, Floats]]
_CONTEXTS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**22


def _blocks(task: EvaluationSet, enough: int) -> Iterator[tuple[dict[int, Ints], Ragged]]:
    """This rank's examples with their candidates, and their contexts. A block ends once it has `enough` candidates."""
    block, count, rows = {}, 0, task.own_rows.tolist()
    for row in rows:
        block[row] = task.candidates(row)
        count += len(block[row])
        if count >= enough or len(block) == _CONTEXTS_AT_ONCE or row == rows[-1]:
            yield block, task.examples.contexts.take(np.array(list(block)))
            block, count = {}, 0


def _needed(indices: Ints, pool: int) -> tuple[Ints, Ints]:
    """The distinct candidates to score for an example, and the index of each of its own among them."""
    if 0 < pool < 4 * len(indices):  # Scoring a whole pool of vectors is quicker than copying most of it.
        return np.arange(pool), indices
    needed, inverse = np.unique(indices, return_inverse=True)
    return needed, inverse


def model_scores(
    model: DualEncoder | CrossEncoder, tokens: Ragged, task: EvaluationSet, batch_tokens: int | None = None
) -> Scored:
    """Of this rank's examples. A GPU is waited for once a block of them, not once an example."""
    distinct, inverse = model.text_format.distinct_candidates(tokens, task.all_candidates)
    index_of_text = np.zeros(len(tokens), np.int64)
    index_of_text[task.all_candidates] = inverse
    pool = 0
    if isinstance(model, DualEncoder):  # Each candidate is encoded once, by one of the ranks.
        mine = np.array_split(distinct, task.ranks.size)[task.ranks.rank] if task.ranks else distinct
        parts = task.gather(to_host(model.encode_candidates(tokens, mine, batch_tokens)))
        vectors, pool = from_host(concatenate(parts)).to(model.device), len(distinct)
    for block, contexts in _blocks(task, _SCORES_AT_ONCE if pool else PAIRS_AT_ONCE):
        wanted = [_needed(index_of_text[own], pool) for own in block.values()]
        needed = Ragged.from_rows([own for own, _ in wanted])
        if isinstance(model, CrossEncoder):
            found = model.score_pairs(tokens, contexts, Ragged(distinct[needed.values], needed.bounds), batch_tokens)
        else:
            own_vectors = (vectors if len(own) == pool else select(vectors, own) for own, _ in wanted)
            separate = model.encode_contexts(tokens, contexts, batch_tokens).separate()
            found = torch.cat(list(map(model.scoring.scores, separate, own_vectors)), 1)[0]
        scores = Ragged(found.cpu().numpy(), needed.bounds)
        for number, (row, candidates) in enumerate(block.items()):
            yield row, candidates, scores[number][wanted[number][1]]
