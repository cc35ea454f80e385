"""Whole scores of contexts: the neural part of a candidate's best passage and its questions, plus the lexical part."""

from collections.abc import Sequence

import numpy as np
import torch

from finetune.model.heads.head import ContextVectors
from finetune.model.towers import DualEncoder
from finetune.ragged import Ragged
from finetune.search.confidence import Floats
from finetune.search.index import Index
from finetune.search.lexical import Query
from finetune.search.results import Found
from finetune.search.scoring import Best, Scorer, pooled_scores
from finetune.search.terms import Bags
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints
from shards.text.options import clean_text

Contexts = Sequence[list[str]]
# Of FAQ data with more texts, only the best so many count towards their answers' scores.
_POOLED_TEXTS = 20_000
# So many characters for each token hold a text's first passage.
_CHARACTERS_PER_TOKEN = 32


def queries_of(stored: StoredModel, contexts: Contexts) -> list[Query]:
    """Empty for a model without a lexical part."""
    lexicon = stored.answers.lexicon
    return [Query.of(lexicon, turns) for turns in contexts] if lexicon else []


def _turns(stored: StoredModel, contexts: Contexts, first_row: int = 0) -> tuple[list[str], Ragged]:
    """The turns that the model reads, and each context's rows among them."""
    read = list(map(stored.model.text_format.last_turns, contexts))
    turns = [turn for context in read for turn in context]
    return turns, Ragged.of(first_row + np.arange(len(turns)), list(map(len, read)))


def _neural_scores(
    stored: StoredModel, contexts: Contexts, texts: Sequence[str], lists: Sequence[Ints], whole: bool
) -> list[Floats]:
    (turns, rows), candidates = _turns(stored, contexts, len(texts)), np.arange(len(texts))
    scorer = Scorer(stored, [*map(clean_text, texts), *turns], candidates, candidates if whole else candidates[:0])
    return scorer(rows, lists)


def score_texts(
    stored: StoredModel, contexts: Contexts, texts: Sequence[str], lists: Sequence[Ints] | None = None
) -> list[Floats]:
    """For each context, of all `texts`, or of those at the indices in its list."""
    lists = [np.arange(len(texts))] * len(contexts) if lists is None else lists
    scores = _neural_scores(stored, contexts, texts, lists, whole=True)
    if not (queries := queries_of(stored, contexts)):
        return scores
    bags = Bags.of(texts)
    return [neural + query.scores(bags, rows) for neural, query, rows in zip(scores, queries, lists, strict=True)]


def reranked_scores(stored: StoredModel, contexts: Contexts, matched: Sequence[list[list[str]]]) -> list[Floats]:
    """`matched` has, for each context and result, the texts by which the first stage found it. The best one counts."""
    numbers: dict[str, int] = {}
    lists = [
        Ragged.from_rows([[numbers.setdefault(text, len(numbers)) for text in texts] for texts in results])
        for results in matched
    ]
    found = score_texts(stored, contexts, list(numbers), [rows.values for rows in lists])
    return [np.maximum.reduceat(scores, rows.bounds[:-1]) for scores, rows in zip(found, lists, strict=True)]


def best_passage(stored: StoredModel, texts: list[str], neural: Floats, query: Query | None) -> str:
    """`texts` are a candidate and then its passages after the first. Here each has a lexical score of its own."""
    opening = texts[0][: _CHARACTERS_PER_TOKEN * stored.model.text_format.max_candidate_tokens]
    passages = [stored.split([clean_text(opening)])[0][0], *texts[1:]]
    return passages[int((neural + (query.scores(Bags.of(passages)) if query else 0)).argmax())]


def encode_contexts(stored: StoredModel, model: DualEncoder, contexts: Contexts) -> ContextVectors:
    turns, rows = _turns(stored, contexts)
    return model.encode_contexts(stored.tokenize(turns), rows, None, stored.answers.turn_weights)


class Search:
    """Contexts, encoded once for any number of questions to an index. They are named by their numbers."""

    def __init__(self, stored: StoredModel, contexts: Contexts) -> None:
        self._stored, self._contexts, self._queries = stored, contexts, queries_of(stored, contexts)
        model = stored.model
        self._dual = (
            (model.scoring, encode_contexts(stored, model, contexts)) if isinstance(model, DualEncoder) else None
        )

    def _best_rows(self, index: Index, top: int, fraction: float) -> Best:
        if self._dual:
            return index.search(*self._dual, top, fraction, self._queries)
        every = [np.arange(len(index))] * len(self._contexts)
        scores = np.stack(_neural_scores(self._stored, self._contexts, index.texts(), every, whole=False))
        if self._queries:
            scores = scores + np.stack(list(map(index.lexical_scores, self._queries)))
        ordered = torch.from_numpy(scores).sort(descending=True, stable=True)
        return Best(ordered.values[:, :top], ordered.indices[:, :top])

    def best(self, index: Index, top: int, fraction: float) -> list[Found]:
        """An answer's score is the log-sum-exp over its best passage and its stored questions."""
        records, count = index.records, index.candidate_count
        wanted = max(_POOLED_TEXTS, 10 * top) if records.has_questions else top
        if records.passages:  # So many rows hold `top` candidates, even if the longest ones come first.
            wanted = max(wanted, int(np.sort(records.by_answer.lengths)[-top:].sum()))
        best_rows = self._best_rows(index, min(wanted, len(index)), fraction if wanted < len(index) else 1)
        found = []
        for scores, rows in zip(*(part.cpu().numpy() for part in best_rows), strict=True):
            if count == len(index):
                found.append(Found(rows, scores, count))
                continue
            is_question, answers = rows >= records.first_question, records.answers[rows]
            counted = is_question.copy()
            counted[np.flatnonzero(~is_question)[np.unique(answers[~is_question], return_index=True)[1]]] = True
            # The last group is that of NO_ANSWER, whether or not it was found.
            names, groups = np.unique(np.append(answers[counted] % (count + 1), count), return_inverse=True)
            pooled = pooled_scores(scores[counted], groups[:-1], len(names) - 1, self._stored.answers.logit_scale)
            best = (-pooled[:-1]).argsort(kind="stable")[:top]
            found.append(Found(names[best], pooled[best], count, rows[is_question], float(pooled[-1])))
        return found

    def _of_rows(self, number: int, index: Index, rows: Ints) -> Floats:
        if self._dual is None:
            texts = [index.record(row).text for row in rows]
            return _neural_scores(self._stored, [self._contexts[number]], texts, [np.arange(len(rows))], False)[0]
        scoring, contexts = self._dual
        vectors = index.vectors.take(rows).to(contexts.vectors.device)
        return scoring.score(contexts.take(slice(number, number + 1)), vectors)[0].cpu().numpy()

    def scores(self, number: int, index: Index, candidates: Ints) -> Floats:
        """Of some candidates of an index without questions."""
        rows = index.records.by_answer.take(candidates)
        neural = np.maximum.reduceat(self._of_rows(number, index, rows.values), rows.bounds[:-1])
        return neural + index.lexical_scores(self._queries[number], candidates) if self._queries else neural

    def passage(self, number: int, index: Index, candidate: int) -> str | None:
        """The best one, if it has several."""
        if not index.records.passages or len(rows := index.records.passages_of(candidate)) < 2:
            return None
        texts, query = [index.record(row).text for row in rows], self._queries[number] if self._queries else None
        return best_passage(self._stored, texts, self._of_rows(number, index, rows), query)

    def matched(self, number: int, index: Index, found: Found) -> list[list[str]]:
        """For each result its best passage, and its nearest stored question."""
        return [
            [
                self.passage(number, index, row) or index.record(row).text,
                *(index.record(question).text for question in found.questions_of(row, index)[:1]),
            ]
            for row in found.rows.tolist()
        ]
