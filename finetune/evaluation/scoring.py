"""Scores for a task's examples: a model's, BM25's and chance's."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.evaluation.metrics import Floats
from finetune.ragged import Ragged
from finetune.ranking.model import PAIRS_AT_ONCE, RankingModel
from finetune.ranking.outputs import poly_scores
from finetune.tasks.evaluation_set import EvaluationSet
from polyenc_core.arrays import Ints
from pretrain.model.packing import to_device

# For each example: its row, its candidates and their scores.
Scored = Iterator[tuple[int, Ints, Floats]]
# Every rank's value, given this rank's.
Gather = Callable[[Any], list[Any]]
_CONTEXTS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**22
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def _blocks(evaluation_set: EvaluationSet, rows: Ints, enough: int) -> Iterator[dict[int, Ints]]:
    """Examples with their candidates. A block ends once it has `enough` candidates."""
    block, count = {}, 0
    for row in rows.tolist():
        block[row] = evaluation_set.candidates(row)
        count += len(block[row])
        if count >= enough or len(block) == _CONTEXTS_AT_ONCE or row == rows[-1]:
            yield block
            block, count = {}, 0


def _needed(indices: Ints, total: int, is_cross: bool) -> tuple[Ints, Ints]:
    """The distinct candidates to score for an example, and the index of each of its own among them."""
    if not is_cross and 4 * len(indices) > total:  # Scoring a whole pool is quicker than copying most of it.
        return np.arange(total), indices
    needed, inverse = np.unique(indices, return_inverse=True)
    return needed, inverse


def _dual_scores(contexts: list[Tensor], vectors: Tensor, needed: Ragged) -> Tensor:
    scores = []
    for row, context in enumerate(contexts):
        own = vectors if len(needed[row]) == len(vectors) else vectors[to_device(needed[row], vectors.device)]
        scores.append(poly_scores(context[None], None, own)[0])
    return torch.cat(scores)


def model_scores(
    model: RankingModel, tokens: Ragged, evaluation_set: EvaluationSet, rank: int = 0, ranks: int = 1,
    gather: Gather = lambda value: [value], batch_tokens: int | None = None,
) -> Scored:  # fmt: skip
    """This rank's share of the examples. A GPU is waited for once a block of them, not once an example."""
    text_format, is_cross = model.head_config.text_format, model.head_config.arch == "cross"
    distinct, inverse = text_format.distinct_candidates(tokens, evaluation_set.all_candidates)
    index_of_text = np.zeros(len(tokens), np.int64)
    index_of_text[evaluation_set.all_candidates] = inverse
    if not is_cross:  # Each candidate is encoded once, by one of the ranks.
        encoded = model.encode_candidates(
            text_format.candidates(tokens, np.array_split(distinct, ranks)[rank]), batch_tokens
        )
        vectors = torch.cat([to_device(part, model.device) for part in gather(encoded.cpu().numpy())])
    for block in _blocks(
        evaluation_set, evaluation_set.rows[rank::ranks], PAIRS_AT_ONCE if is_cross else _SCORES_AT_ONCE
    ):
        contexts = evaluation_set.examples.contexts.take(np.array(list(block)))
        wanted = [_needed(index_of_text[own], len(distinct), is_cross) for own in block.values()]
        needed = Ragged.from_rows([own for own, _ in wanted])
        if is_cross:
            found = model.score_pairs(tokens, contexts, Ragged(distinct[needed.values], needed.bounds), batch_tokens)
        else:
            context_vectors = model.encode_contexts(text_format.contexts(tokens, contexts), batch_tokens)
            found = _dual_scores(context_vectors.separate(), vectors, needed)
        scores = Ragged(found.cpu().numpy(), needed.bounds)
        for number, (row, candidates) in enumerate(block.items()):
            yield row, candidates, scores[number][wanted[number][1]]


def _words(texts: Iterable[str]) -> list[str]:
    return _WORD.findall(" ".join(texts).casefold())


def bm25_scores(evaluation_set: EvaluationSet, rows: Ints) -> Scored:
    """The whole context is the query, and word statistics come from all of the task's candidates."""
    import bm25s

    examples, texts = evaluation_set.examples, evaluation_set.all_candidates
    index = bm25s.BM25()
    index.index([_words([examples.text(text)]) or ["_"] for text in texts], show_progress=False)
    for row in rows:
        candidates = evaluation_set.candidates(row)
        query = [word for word in _words(examples.strings(examples.contexts[row])) if word in index.vocab_dict]
        yield (
            row,
            candidates,
            index.get_scores(query)[texts.searchsorted(candidates)] if query else np.zeros(len(candidates)),
        )


def constant_scores(evaluation_set: EvaluationSet, rows: Ints) -> Scored:
    for row in rows:
        candidates = evaluation_set.candidates(row)
        yield row, candidates, np.zeros(len(candidates))
