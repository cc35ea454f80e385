"""From texts to a tower's input. Training, evaluation and ranking all go through here."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from finetune.model.prompts import NO_PROMPTS, Prompts
from finetune.ragged import Ragged, side_by_side
from polyenc_core.arrays import Ints
from polyenc_core.console import warn
from polyenc_core.draws import Keys
from shards.tokenizer import SpecialTokens, TextTokenizer

# No vocabulary averages this many characters a token, so a text can be cut here before it is tokenized.
_CHARACTERS_PER_TOKEN = 32
_TOKENIZED_AT_ONCE = 8192
_MANY_CUT = 0.05


@dataclass(frozen=True)
class Tokens:
    """Each text's tokens in both of its roles. They differ only where a prompt changes one side's first word."""

    as_turns: Ragged
    as_candidates: Ragged

    def __len__(self) -> int:
        return len(self.as_turns)

    def plus(self, other: "Tokens") -> "Tokens":
        return Tokens(
            Ragged.joined([self.as_turns, other.as_turns]), Ragged.joined([self.as_candidates, other.as_candidates])
        )

    def save(self, folder: Path) -> None:
        self.as_turns.save(folder, "tokens")
        if self.as_candidates is not self.as_turns:
            self.as_candidates.save(folder, "candidate_tokens")

    @classmethod
    def open(cls, folder: Path) -> Self:
        as_turns, differ = Ragged.open(folder, "tokens"), (folder / "candidate_tokens.npy").exists()
        return cls(as_turns, Ragged.open(folder, "candidate_tokens") if differ else as_turns)


@dataclass(frozen=True)
class Texts:
    """Token sequences with their special tokens."""

    tokens: Ragged
    # For pairs: where segment 1 starts in each.
    label_starts: Ints | None = None
    # Where each text is a turn: how many of them each context has.
    turn_counts: Ints | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def lengths(self) -> Ints:
        return self.tokens.lengths

    @property
    def segments(self) -> Ints:
        if self.label_starts is None:
            return np.zeros(len(self.tokens.values), np.int64)
        return (self.tokens.position_of_value >= np.repeat(self.label_starts, self.lengths)).astype(np.int64)

    def take(self, rows: Ints) -> "Texts":
        return Texts(self.tokens.take(rows), None if self.label_starts is None else self.label_starts[rows])


def _longest_first(inputs: Ragged, labels: Ragged, limit: int) -> tuple[Ragged, Ragged]:
    """As transformers cuts a pair: the shorter text gets up to half of the limit, and the longer one the rest."""
    shorter = np.minimum(np.minimum(inputs.lengths, labels.lengths), limit // 2)
    input_room = np.where(inputs.lengths > labels.lengths, limit - shorter, shorter)
    dropped = np.repeat(inputs.lengths - input_room, inputs.lengths)
    label_room = np.repeat(limit - input_room, labels.lengths)
    return inputs.where(inputs.position_of_value >= dropped), labels.where(labels.position_of_value < label_room)


@dataclass(frozen=True)
class TextFormat:
    """A context keeps its last tokens and a candidate its first. The limits leave out special tokens and prompts."""

    special: SpecialTokens
    max_context_tokens: int
    max_candidate_tokens: int
    prompts: Prompts = field(default=NO_PROMPTS, kw_only=True)
    # A reranker's limit for a context and a candidate together, where that is less than the sum of the two above.
    max_pair_tokens: int | None = field(default=None, kw_only=True)
    # As in ParlAI, a candidate that reaches its limit loses the special tokens that would end it.
    cuts_candidate_suffix: bool = field(default=False, kw_only=True)
    # Each of a context's last so many turns is a text of its own. Otherwise they are joined.
    turns: int | None = field(default=None, kw_only=True)

    @property
    def longest_single(self) -> int:
        context = len(self.prompts.context_tokens) + self.max_context_tokens
        candidate = len(self.prompts.candidate_tokens) + self.max_candidate_tokens
        return max(context, candidate) + self.special.single_specials

    @property
    def longest_pair(self) -> int:
        texts = self.max_pair_tokens or self.max_context_tokens + self.max_candidate_tokens
        prompts = len(self.prompts.context_tokens) + len(self.prompts.candidate_tokens)
        return texts + prompts + self.special.pair_specials

    def last_turns(self, turns: list[str]) -> list[str]:
        """Those of a context that may lie inside its limit. Tokenizing the others would be wasted."""
        if self.turns:
            return turns[-self.turns :]
        turns, limit = turns[-self.max_context_tokens - 1 :], self.max_context_tokens * _CHARACTERS_PER_TOKEN
        later = sum(length < limit for length in itertools.accumulate(map(len, reversed(turns))))
        return turns[-later - 1 :]

    def tokenize(self, tokenizer: TextTokenizer, texts: Iterable[str]) -> Tokens:
        spaces = self.prompts.spaces
        texts = texts if spaces[0] == spaces[1] else list(texts)
        by_space = {space: self._tokenize(tokenizer, (" " * space + text for text in texts)) for space in set(spaces)}
        return Tokens(by_space[spaces[0]], by_space[spaces[1]])

    def _tokenize(self, tokenizer: TextTokenizer, texts: Iterable[str]) -> Ragged:
        """Each text's tokens, less a middle that neither a context nor a candidate would keep."""
        head, tail = self.max_candidate_tokens, self.max_context_tokens
        first, last = head * _CHARACTERS_PER_TOKEN, tail * _CHARACTERS_PER_TOKEN
        cut = (text if len(text) <= first + last else f"{text[:first]} {text[-last:]}" for text in texts)
        parts = [Ragged.of(np.zeros(0, np.int32), [])]
        while batch := list(itertools.islice(cut, _TOKENIZED_AT_ONCE)):
            whole = Ragged.of(*tokenizer.encode_flat(batch))
            positions = whole.position_of_value
            kept = (positions < head) | (positions >= np.repeat(whole.lengths, whole.lengths) - tail)
            parts.append(Ragged.of(whole.values[kept], np.minimum(whole.lengths, head + tail)))
        return Ragged.joined(parts)

    def _joined_turns(self, tokens: Ragged, contexts: Ragged) -> Ragged:
        limit, rows = self.max_context_tokens, np.arange(len(contexts))
        # Only turns that end inside the limit are copied.
        ends = (tokens.bounds[contexts.values + 1] - tokens.bounds[contexts.values] + 1).cumsum()
        inside = np.repeat(ends[contexts.bounds[1:] - 1], contexts.lengths) - ends < limit
        turns = side_by_side(
            [[self.special.separator], tokens.take(contexts.values[inside], last=limit)], int(inside.sum())
        )
        kept = np.concatenate([[0], inside.cumsum()])[contexts.bounds]
        starts = turns.bounds[kept]
        # The separator before a context's first turn goes.
        opens = kept[1:] - kept[:-1] == contexts.lengths
        values = np.delete(turns.values, starts[:-1][opens])
        return Ragged.of(values, np.diff(starts) - opens).take(rows, last=limit)

    def _ends(self, suffix: list[int], candidates: Ragged) -> Ragged | list[int]:
        if not self.cuts_candidate_suffix:
            return suffix
        has_room = candidates.lengths < self.max_candidate_tokens
        return Ragged.of(np.tile(np.array(suffix, np.int32), has_room.sum()), has_room * len(suffix))

    def contexts(self, tokens: Tokens, contexts: Ragged) -> Texts:
        """`contexts` holds each context's turns as rows of `tokens`."""
        prefix = [*self.special.prefix, *self.prompts.context_tokens]
        if not self.turns:
            parts = (prefix, self._joined_turns(tokens.as_turns, contexts), self.special.single_suffix)
            return Texts(side_by_side(parts, len(contexts)))
        last = contexts.take(np.arange(len(contexts)), last=self.turns)
        parts = (prefix, tokens.as_turns.take(last.values, last=self.max_context_tokens), self.special.single_suffix)
        return Texts(side_by_side(parts, len(last.values)), turn_counts=last.lengths)

    def candidates(self, tokens: Tokens, rows: Ints) -> Texts:
        prefix = [*self.special.prefix, *self.prompts.candidate_tokens]
        kept = tokens.as_candidates.take(rows, first=self.max_candidate_tokens)
        return Texts(side_by_side((prefix, kept, self._ends(self.special.single_suffix, kept)), len(rows)))

    def pairs(self, tokens: Tokens, contexts: Ragged, candidates: Ragged) -> Texts:
        """Each context joined with each of its candidates, for a cross-encoder."""
        special = self.special
        inputs = self._joined_turns(tokens.as_turns, contexts).take(candidates.row_of_value)
        labels = tokens.as_candidates.take(candidates.values, first=self.max_candidate_tokens)
        if self.max_pair_tokens:
            inputs, labels = _longest_first(inputs, labels, self.max_pair_tokens)
        prefix = [*special.prefix, *self.prompts.context_tokens]
        middle = [*special.middle, *self.prompts.candidate_tokens]
        joined = side_by_side((prefix, inputs, middle, labels, self._ends(special.suffix, labels)), len(labels))
        label_starts = len(prefix) + inputs.lengths + special.middle_in_first_segment
        return Texts(joined, label_starts if special.label_segment else None)

    def candidate_keys(self, tokens: Tokens, rows: Ints) -> Keys:
        """Equal for candidates that the model cannot tell apart, such as two spellings under an uncased tokenizer."""
        return tokens.as_candidates.take(rows, first=self.max_candidate_tokens).hashes()

    def distinct_candidates(self, tokens: Tokens, rows: Ints) -> tuple[Ints, Ints]:
        """The rows that differ in their tokens, and each row's index among them.

        Scoring these alone makes the others tie exactly, although rounding depends on what shares a pass.
        """
        _, firsts, inverse = np.unique(self.candidate_keys(tokens, rows), return_index=True, return_inverse=True)
        kept, indices = np.unique(firsts[inverse], return_inverse=True)
        return rows[kept], indices

    def warn_of_cuts(self, where: object, tokens: Tokens, candidates: Ints, contexts: Ragged | None = None) -> None:
        """Say how many texts are longer than the model reads, if many are."""
        lengths = tokens.as_candidates.lengths[np.unique(candidates)]
        if cut := _many_cut("candidates", where, lengths, self.max_candidate_tokens):
            cure = "To read more of them, train with a higher --max-candidate-tokens."
            warn(f"{cut} first {self.max_candidate_tokens} tokens. {cure}")
        if contexts is not None:  # A separator stands between two turns.
            joined = np.add.reduceat(tokens.as_turns.lengths[contexts.values] + 1, contexts.bounds[:-1]) - 1
            lengths = tokens.as_turns.lengths[contexts.values[contexts.bounds[1:] - 1]] if self.turns else joined
            if cut := _many_cut("contexts", where, lengths, self.max_context_tokens):
                warn(f"{cut} last {self.max_context_tokens} tokens, which usually matter most.")


def _many_cut(noun: str, where: object, lengths: Ints, limit: int) -> str | None:
    if (cut := int((lengths > limit).sum())) <= _MANY_CUT * len(lengths):
        return None
    return f"{cut:,} of the {len(lengths):,} {noun} of {where} ({cut / len(lengths):.0%}) are cut to their"
