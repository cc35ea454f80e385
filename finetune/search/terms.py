"""Texts as bags of terms, in any script. A term is known by its CRC-32, which sparse indexes take as it is."""

import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import regex
from numpy.typing import NDArray

from finetune.ragged import Ragged, mapped_as
from polyenc_core.arrays import Ints
from shards.blocks import concatenated_ranges

# These have no spaces between words. Korean has, but joins its particles to them.
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED = "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + "ー"
_RUN_OR_WORD = regex.compile(rf"([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+)", regex.V1)
_STEM_LETTERS = 5


def words_of(text: str) -> list[str]:
    """In a script without spaces, each character and each pair of neighbours counts as a word.

    >>> words_of("Two cats, 猫が")
    ['two', 'cats', '猫', 'が', '猫が']
    """
    words = []
    for run, word in _RUN_OR_WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        words += [word] if word else [*run, *map(str.__add__, run, run[1:])]
    return words


def _stem(word: str) -> str:
    """Crude, but it needs no list for each language. A number or a code stays whole.

    >>> list(map(_stem, ["cats", "is", "delivery", "delivered", "err40412"]))
    ['cat', 'is', 'deliv', 'deliv', 'err40412']
    """
    return (word.removesuffix("s") if len(word) > 3 else word)[:_STEM_LETTERS] if word.isalpha() else word


def terms_of(text: str) -> list[int]:
    return [zlib.crc32(_stem(word).encode()) for word in words_of(text)]


@dataclass(frozen=True)
class Bags:
    """For each document its distinct terms, and how often each occurs. An entry is one of those."""

    terms: Ragged
    counts: NDArray[np.int32]  # [entries]

    @classmethod
    def of(cls, documents: Iterable[str]) -> Self:
        bags = [np.array(list(Counter(terms_of(text)).items()), np.uint32).reshape(-1, 2) for text in documents]
        terms, counts = np.concatenate([np.zeros((0, 2), np.uint32), *bags]).T
        return cls(Ragged.of(terms.copy(), list(map(len, bags))), counts.astype(np.int32))

    def __len__(self) -> int:
        return len(self.terms)

    def save(self, folder: Path) -> None:
        self.terms.save(folder, "terms")
        np.save(folder / "term_counts.npy", self.counts)

    @classmethod
    def open(cls, folder: Path, documents: int) -> Self:
        """Raises ValueError if they are damaged."""
        terms = Ragged.open(folder, "terms")
        if not terms.is_whole(documents, np.uint32, len(terms.values)):
            raise ValueError("its terms do not match its texts")
        return cls(terms, mapped_as(folder / "term_counts.npy", np.int32, len(terms.values)))

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(np.concatenate([[0], self.counts.cumsum(dtype=np.int64)])[self.terms.bounds])

    @cached_property
    def _inverted(self) -> tuple[NDArray[Any], Ints, NDArray[Any]]:
        """The entries' terms, documents and counts, sorted by term."""
        order = self.terms.values.argsort(kind="stable")
        return self.terms.values[order], self.terms.row_of_value[order], self.counts[order]

    def matches(self, terms: NDArray[np.uint32], most: int = 2**62) -> tuple[Ints, Ints, NDArray[Any]]:
        """Up to `most` entries of these terms, the rarest first: which of them each is, its document and its count."""
        known, documents, counts = self._inverted
        starts = known.searchsorted(terms)
        sizes = known.searchsorted(terms, "right") - starts
        order = sizes.argsort(kind="stable")
        sizes = np.diff(sizes[order].cumsum().clip(max=most), prepend=0)
        entries = concatenated_ranges(starts[order], sizes)
        return np.repeat(order, sizes), documents[entries], counts[entries]

    def matches_among(self, terms: NDArray[np.uint32], documents: Ints) -> tuple[Ints, Ints, NDArray[Any]]:
        """Likewise for sorted terms, in a few documents, which are then numbered from 0."""
        sizes = self.terms.bounds[documents + 1] - self.terms.bounds[documents]
        entries = concatenated_ranges(self.terms.bounds[documents], sizes)
        which = terms.searchsorted(found := self.terms.values[entries])
        is_match = np.append(terms, -1)[which] == found
        return which[is_match], np.repeat(np.arange(len(documents)), sizes)[is_match], self.counts[entries[is_match]]
