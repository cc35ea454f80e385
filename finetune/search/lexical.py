"""The lexical part of a score: BM25 (Robertson and Zaragoza 2009), with fitted weights for the context's terms.

    lexical(ctxt, cand) = sum over their shared terms t of  q_t * tf_t (k1 + 1) / (tf_t + k1 (1 - b + b |cand| / avg))
    q_t = w_1 idf_t + w_2 idf_t^3 for a term of the last turn, and w_3 idf_t + w_4 idf_t^3 for one of earlier turns only

The cube lets rare words decide, as a list of stop words would. The term counts are the model's, so a score does not
depend on the other candidates.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.data.examples import MAX_TURNS
from finetune.model.head_config import Lexicon
from finetune.search.confidence import Floats
from finetune.search.terms import Bags, terms_of
from polyenc_core.arrays import Ints

_K1, _B = 1.2, 0.75
_CONTEXT_CHARACTERS = 20_000
# Rarer terms are not stored, and count as if one text had them.
_MOST_TERMS, _FEWEST_TEXTS = 20_000, 3
# Under this fraction of the documents, it is quicker to read them than the terms' postings.
_FEW_DOCUMENTS = 0.05


def count_terms(texts: Iterable[str], average_length: float) -> Lexicon:
    """Its weights are zero."""
    counts, total = Counter[int](), 0
    for text in texts:
        counts.update(dict.fromkeys(terms_of(text), 1))
        total += 1
    common = " ".join(f"{term}:{count}" for term, count in counts.most_common(_MOST_TERMS) if count >= _FEWEST_TEXTS)
    return Lexicon((0, 0, 0, 0), total, round(max(1, average_length), 2), common)


@lru_cache(maxsize=4)
def _term_counts(stored: str) -> dict[int, int]:
    return {int(term): int(count) for term, count in (pair.split(":") for pair in stored.split())}


@lru_cache(maxsize=1024)
def _turn_terms(turn: str) -> frozenset[int]:
    return frozenset(terms_of(turn))


def term_features(lexicon: Lexicon, turns: Sequence[str]) -> tuple[NDArray[np.uint32], Floats]:
    """A context's terms in order, and [terms, 4]: what each of the weights multiplies."""
    bags, room = [], _CONTEXT_CHARACTERS
    for turn in reversed(turns[-MAX_TURNS:]):
        if room > 0:
            bags.append(_turn_terms(turn[-room:]))
        room -= len(turn)
    terms, known = sorted(frozenset().union(*bags)), _term_counts(lexicon.term_counts)
    counts = np.array([known.get(term, 1) for term in terms])
    idf = np.log1p((lexicon.texts - counts + 0.5) / (counts + 0.5)) / math.log(1 + lexicon.texts)
    powers, is_last = np.stack([idf, idf**3], 1), np.array([term in bags[0] for term in terms], bool)[:, None]
    return np.array(terms, np.uint32), np.concatenate([powers * is_last, powers * ~is_last], 1)


def saturated(counts: Floats, lengths: Floats, average_length: float) -> Floats:
    """A candidate's side of the sum, from its terms' counts and its length."""
    return np.asarray(counts * (_K1 + 1) / (counts + _K1 * (1 - _B + _B * lengths / average_length)))


def sparse_vector(lexicon: Lexicon, text: str) -> dict[int, float]:
    bag = Bags.of([text])
    return dict(
        zip(bag.terms.values.tolist(), saturated(bag.counts, bag.lengths, lexicon.average_length).tolist(), strict=True)
    )


class Query(NamedTuple):
    """A context's side of the sum."""

    terms: NDArray[np.uint32]
    weights: Floats
    average_length: float

    @classmethod
    def of(cls, lexicon: Lexicon, turns: Sequence[str]) -> "Query":
        terms, features = term_features(lexicon, turns)
        return cls(terms, features @ lexicon.weights, lexicon.average_length)

    def _products(self, which: Ints, counts: Floats, lengths: Ints) -> Floats:
        return np.asarray(self.weights[which] * saturated(counts, lengths, self.average_length))

    def scores(self, bags: Bags, documents: Ints | None = None) -> Floats:
        """Of these documents, or of all."""
        if documents is not None and len(documents) < _FEW_DOCUMENTS * len(bags):
            which, found, counts = bags.matches_among(self.terms, documents := documents % len(bags))
            products = self._products(which, counts, bags.lengths[documents[found]])
            return np.bincount(found, products, len(documents)).astype(float)
        which, found, counts = bags.matches(self.terms)
        scores = np.bincount(found, self._products(which, counts, bags.lengths[found]), len(bags)).astype(float)
        return scores if documents is None else scores[documents]

    def proposals(self, bags: Bags, count: int, effort: int) -> Ints:
        """The best documents, as far as `effort` entries of the rarest terms tell."""
        which, found, counts = bags.matches(self.terms, effort)
        documents, inverse = np.unique(found, return_inverse=True)
        sums = np.bincount(inverse, self._products(which, counts, bags.lengths[found]))
        return documents[(-sums).argsort(kind="stable")[:count]]
