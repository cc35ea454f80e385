"""The prompts that stand before a context and a candidate, such as e5's `query: ` and `passage: `."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from polyenc_core.console import warn
from shards.text.options import valid_unicode
from shards.tokenizer import TextTokenizer

_SAMPLE = "word and word"


class GivenPrompts(NamedTuple):
    """A user's own. None leaves the model's as it is, and an empty one removes it."""

    context_prompt: str | None = None
    candidate_prompt: str | None = None

    def over(self, own: tuple[str, str]) -> tuple[str, str]:
        context, candidate = (old if new is None else new for old, new in zip(own, self, strict=True))
        return context, candidate


@dataclass(frozen=True)
class Prompts:
    context: str = ""
    candidate: str = ""
    context_tokens: tuple[int, ...] = ()
    candidate_tokens: tuple[int, ...] = ()
    # Tokenizers such as RoBERTa's make the space that ends a prompt part of the next word.
    space_before_text: bool = False

    @classmethod
    def of(cls, tokenizer: TextTokenizer, context: str, candidate: str) -> Self:
        """A text is tokenized once, without its prompt. The tokens should still be those of the two together."""
        texts = valid_unicode(context), valid_unicode(candidate)
        tokens = [tuple(own.tolist()) for own in tokenizer.encode([text.rstrip(" ") for text in texts])]
        together = [own.tolist() for own in tokenizer.encode([text + _SAMPLE for text in texts])]
        for space in ("", " "):
            sample = tokenizer.encode([space + _SAMPLE])[0].tolist()
            if together == [[*own, *sample] for own in tokens]:
                return cls(*texts, tokens[0], tokens[1], bool(space))
        warn(
            "This model's tokenizer joins a prompt to the first word of the text, and polyenc tokenizes the two apart. "
            "Vectors will differ a little from those of the joined text."
        )
        return cls(*texts, tokens[0], tokens[1])

    def unpooled_tokens(self, tokenizer: TextTokenizer) -> tuple[int, int]:
        """What sentence-transformers leaves out of each side's pooling, with include_prompt=false."""
        prefix = len(tokenizer.special_tokens.prefix)
        context, candidate = (len(own) for own in tokenizer.encode([self.context, self.candidate]))
        return prefix + context if self.context else 0, prefix + candidate if self.candidate else 0


NO_PROMPTS = Prompts()
OWN_PROMPTS = GivenPrompts()
