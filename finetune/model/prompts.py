"""The prompts that stand before a context and a candidate, such as e5's `query: ` and `passage: `."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from polyenc_core.console import warn
from shards.text.options import valid_unicode
from shards.tokenizer import TextTokenizer

_SAMPLE = "word and word"


class GivenPrompts(NamedTuple):
    """A user's. None leaves the model's as it is, and an empty one removes it."""

    context_prompt: str | None = None
    candidate_prompt: str | None = None

    def over(self, stored: tuple[str, str]) -> tuple[str, str]:
        context, candidate = (old if new is None else new for old, new in zip(stored, self, strict=True))
        return context, candidate


def _tokenized(tokenizer: TextTokenizer, prompt: str) -> tuple[tuple[int, ...], bool]:
    """The prompt's tokens, and whether a text needs a space before it to get the tokens that it has after them."""
    alone, joined, plain, spaced = (
        tokens.tolist() for tokens in tokenizer.encode([prompt.rstrip(" "), prompt + _SAMPLE, _SAMPLE, f" {_SAMPLE}"])
    )
    if joined not in (alone + plain, alone + spaced):
        warn(f"The prompt {prompt!r} runs into a text's first word, and polyenc keeps them apart. End it with a space.")
    return tuple(alone), joined == alone + spaced != alone + plain


@dataclass(frozen=True)
class Prompts:
    context: str = ""
    candidate: str = ""
    context_tokens: tuple[int, ...] = ()
    candidate_tokens: tuple[int, ...] = ()
    # Tokenizers such as RoBERTa's make the space that ends a prompt part of the next word.
    space_before_text: bool = False
    # Where it differs from that of contexts.
    space_before_candidate: bool | None = None

    @classmethod
    def of(cls, tokenizer: TextTokenizer, context: str, candidate: str) -> Self:
        texts = valid_unicode(context), valid_unicode(candidate)
        (context_tokens, space), (candidate_tokens, other) = (_tokenized(tokenizer, text) for text in texts)
        return cls(*texts, context_tokens, candidate_tokens, space, None if other == space else other)

    @property
    def texts(self) -> tuple[str, str]:
        return self.context, self.candidate

    @property
    def spaces(self) -> tuple[bool, bool]:
        """Whether a context's turn, and a candidate, is tokenized with a space before it."""
        both, candidate = self.space_before_text, self.space_before_candidate
        return both, both if candidate is None else candidate

    def unpooled_tokens(self, tokenizer: TextTokenizer) -> tuple[int, int]:
        """What sentence-transformers leaves out of each side's pooling, with include_prompt=false."""
        prefix = len(tokenizer.special_tokens.prefix)
        context, candidate = map(len, tokenizer.encode(list(self.texts)))
        return prefix + context if self.context else 0, prefix + candidate if self.candidate else 0


NO_PROMPTS = Prompts()
NO_GIVEN_PROMPTS = GivenPrompts()
