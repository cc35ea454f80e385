"""Choosing and corrupting the tokens that MLM predicts.

Shards keep no text, so whole words are found from token ids. As for BERT, a word is a run of letters and digits.
Punctuation stands alone, and so does each token of a script without spaces, where a run would be a whole sentence.
"""

import json
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive, uniform
from polyenc_core.errors import UserError
from shards.tokenizer import TextTokenizer

NOT_MASKED = -100
# Thai and Lao, Myanmar, Khmer, kana and Chinese characters.
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}
_SENTENCEPIECE_SPACE = "\u2581"


@dataclass(frozen=True)
class WordBoundaries:
    """Two neighbours are of one word if the first `joins_next` and the second `joins_previous`. Both are by id."""

    joins_previous: NDArray[np.bool_]
    joins_next: NDArray[np.bool_]

    def first_of_word(self, tokens: NDArray[np.int32]) -> Ints:
        """For each token, the index of its word's first. For `a un ##do ##ne b` that is 0 1 1 1 4."""
        starts = np.arange(len(tokens))
        starts[1:][self.joins_next[tokens[:-1]] & self.joins_previous[tokens[1:]]] = 0
        return np.maximum.accumulate(starts)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _WITHOUT_SPACES.match(character)


def _joins_by_bytes(spelling: bytes) -> tuple[bool, bool]:
    # A token may end inside a character, whose first bytes tell its script; any valid rest will do.
    text = (spelling + b"\xa0" * 3).decode(errors="ignore")
    starts_inside_character = not text or 0x80 <= spelling[0] < 0xC0
    ends_inside_character = text != spelling.decode(errors="ignore")
    joins_next = not text or ends_inside_character or text[-1] == " " or _is_letter(text[-1])
    return starts_inside_character or _is_letter(text[0]), joins_next


def _byte_level(token: str) -> tuple[bool, bool]:
    is_plain = not set(token) <= _BYTE_OF.keys()  # An added token is stored as it is written.
    return _joins_by_bytes(token.encode() if is_plain else bytes(map(_BYTE_OF.__getitem__, token)))


def _sentencepiece(token: str) -> tuple[bool, bool]:
    byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
    return _joins_by_bytes(bytes.fromhex(byte[1]) if byte else token.replace(_SENTENCEPIECE_SPACE, " ").encode())


def _rule_of(tokenizer: TextTokenizer) -> Callable[[str], tuple[bool, bool]]:
    state = json.loads(tokenizer.files["tokenizer.json"])
    if prefix := state["model"].get("continuing_subword_prefix"):
        return lambda token: (token.startswith(prefix), True)
    steps = json.dumps([state["normalizer"], state["pre_tokenizer"]], ensure_ascii=False)
    if '"ByteLevel"' in steps:
        return _byte_level
    if _SENTENCEPIECE_SPACE in steps:
        return _sentencepiece
    raise UserError(
        "mask_whole_words needs shards with a WordPiece, byte-level BPE or SentencePiece tokenizer. Turn that key off."
    )


@lru_cache(maxsize=1)
def word_boundaries(tokenizer: TextTokenizer) -> WordBoundaries:
    rule, joins = _rule_of(tokenizer), np.zeros((2, tokenizer.size), bool)
    for token, number in Tokenizer.from_buffer(tokenizer.files["tokenizer.json"]).get_vocab().items():
        joins[:, number] = rule(token)
    joins[:, tokenizer.special_ids] = False
    return WordBoundaries(*joins)


@dataclass(frozen=True)
class Masking:
    share: float = 0.15
    whole_words: bool = False
    # The share falls in a straight line, to reach this at the last of `steps` (arXiv 2305.15096).
    final_share: float | None = None
    steps: int = 1

    def share_at(self, step: int) -> float:
        """`step` is counted from 0."""
        if self.final_share is None:
            return self.share
        return self.share + (self.final_share - self.share) * min(1, step / max(1, self.steps - 1))


class Masker:
    def __init__(self, masking: Masking, tokenizer: TextTokenizer) -> None:
        self._masking, self._mask_id = masking, tokenizer.mask_id or 0
        self._is_ordinary = np.ones(tokenizer.size, bool)
        self._is_ordinary[[*tokenizer.special_ids, tokenizer.special_tokens.separator]] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self._words = word_boundaries(tokenizer) if masking.whole_words else None

    def mask(self, tokens: NDArray[np.int32], keys: Keys, step: int) -> NDArray[np.int32]:
        """Corrupts `tokens` in place, and returns the targets. Each token has a key.

        BERT's rule: of the chosen tokens 80% are masked, 10% replaced at random and 10% kept.
        """
        # A word's tokens share the first one's key, so they are masked together.
        deciding = keys[self._words.first_of_word(tokens)] if self._words else keys
        chosen = np.flatnonzero((uniform(deciding) < self._masking.share_at(step)) & self._is_ordinary[tokens])
        targets = np.full(len(tokens), NOT_MASKED, np.int32)
        targets[chosen] = tokens[chosen]
        draw = uniform(derive(deciding[chosen], 0))
        tokens[chosen[draw < 0.8]] = self._mask_id
        replaced = chosen[draw >= 0.9]
        tokens[replaced] = self._ordinary[below(derive(keys[replaced], 1), len(self._ordinary))]
        return targets
