"""`--exclude`: finding the documents that overlap a test set.

Two texts overlap if they share `NGRAM_WORDS` words in a row, or fewer that both have as whole sentences or turns.
Case, punctuation and spacing do not count.
"""

import itertools
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import regex
from numpy.typing import NDArray

from polyenc_core.arrays import Ints
from polyenc_core.console import log
from polyenc_core.draws import Keys, derive
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from shards.build.plan import groups_within
from shards.config import NGRAM_WORDS, ShardConfig

OVERLAPS = "overlaps a test file"
BATCH_CHARACTERS = 250_000
# Lengths are in quarters of a word. In these scripts spaces do not end words, or not reliably, so each character
# is a token, and counts as a part of a word.
_WORD = 4
_HALF_WORDS = r"\p{Han}\p{Hangul}"
_UNSPACED = _HALF_WORDS + r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SENTENCE_ENDS = "\n.!?。؟।"
_TOKEN = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+|[{_SENTENCE_ENDS}]|[[{_UNSPACED}]--\p{{P}}]")
_LENGTHS = [
    (regex.compile(f"[{characters}]").match, length)
    for characters, length in ((_SENTENCE_ENDS, 0), (_HALF_WORDS, 2), (_UNSPACED, 1))
]


@lru_cache(maxsize=2**18)
def _code(token: str) -> int:
    """Its hash, with its length in the lowest byte."""
    return zlib.crc32(token.encode()) << 8 | next((length for match, length in _LENGTHS if match(token)), _WORD)


def _spans(offsets: Ints, boundaries: Ints, min_words: int) -> tuple[Ints, Ints]:
    """Where each n-gram starts and stops, and each shorter run of whole sentences."""
    starts, stops = [np.arange(len(offsets))], [offsets.searchsorted(offsets + NGRAM_WORDS * _WORD)]
    first = last = np.arange(len(boundaries))
    while len(first):
        first, last = first[last + 1 < len(boundaries)], last[last + 1 < len(boundaries)] + 1
        lengths = offsets[boundaries[last]] - offsets[boundaries[first]]
        is_short = lengths < NGRAM_WORDS * _WORD
        is_span = is_short & (lengths >= min_words * _WORD)
        starts.append(boundaries[first[is_span]])
        stops.append(boundaries[last[is_span]])
        first, last = first[is_short], last[is_short]
    return np.concatenate(starts), np.concatenate(stops)


def span_hashes(texts: Sequence[str], min_words: int) -> tuple[Keys, Ints]:
    """The hash of every span that counts as an overlap, and the number of its text."""
    tokens = [_TOKEN.findall(unicodedata.normalize("NFKC", f"\n{text}\n").casefold()) for text in texts]
    codes = np.fromiter(map(_code, itertools.chain.from_iterable(tokens)), np.int64)
    is_word = (codes & 255) > 0
    words, owners = codes[is_word], np.repeat(np.arange(len(texts)), list(map(len, tokens)))[is_word]
    starts, stops = _spans(np.append(0, (words & 255).cumsum()), np.unique(is_word.cumsum()[~is_word]), min_words)
    owners = np.append(owners, -1)  # For the n-grams that run past the end.
    is_inside = (owners[starts] == owners[stops - 1]) & (owners[starts] >= 0)
    starts, stops = starts[is_inside], stops[is_inside]
    # A span's hash is the sum of its bigrams' hashes, so one running sum gives all spans of any length.
    sums = np.append(np.uint64(0), derive(derive(np.zeros(1, np.uint64), words[:-1]), words[1:]).cumsum())
    return sums[stops - 1] - sums[starts], owners[starts]


class ExcludedTexts:
    def __init__(self, texts_by_file: Mapping[str, Iterable[str]], config: ShardConfig) -> None:
        self._min_words, hashes, all_texts = config.exclude_min_words, [], set[str]()
        for name, raw_texts in texts_by_file.items():
            # The corpus is redacted before it is compared.
            texts, matchable = set(map(config.clean, set(raw_texts))), 0
            for batch in groups_within(texts, len, BATCH_CHARACTERS):
                found, owners = span_hashes(batch, self._min_words)
                hashes.append(found)
                matchable += len(np.unique(owners))
            too_short = f"under {self._min_words} words, and exclude nothing (--set exclude_min_words=N)"
            if not matchable:
                raise UserError(f"All texts of {name} have {too_short}. Lower that, or leave the file out.")
            if matchable < len(texts):
                log(f"{name}: {len(texts) - matchable:,} of its {len(texts):,} texts have {too_short}.")
            all_texts |= texts
        self._hashes = np.unique(np.concatenate(hashes))
        self.fingerprint = fingerprint([sorted(all_texts), self._min_words])

    def overlap(self, documents: Sequence[Sequence[str]]) -> NDArray[np.bool_]:
        """A document's texts are joined, since a test text may be stored as several sentences, or as two halves."""
        hashes, owners = span_hashes(["\n".join(texts) for texts in documents], self._min_words)
        is_known = self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes
        return np.bincount(owners[is_known], minlength=len(documents)) > 0
