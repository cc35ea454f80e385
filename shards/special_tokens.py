"""Where the special tokens go around one text or a pair."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SpecialTokens:
    """A pair is `prefix input middle label suffix`, and a single text is `prefix text single_suffix`."""

    prefix: list[int]
    middle: list[int]
    suffix: list[int]
    single_suffix: list[int]
    # Segment 0 runs through this many tokens of `middle`.
    middle_in_first_segment: int
    # 0 for tokenizers such as RoBERTa's, whose models know one segment.
    label_segment: int
    # Stands between the turns of a context.
    separator: int

    @property
    def pair_specials(self) -> int:
        return len(self.prefix) + len(self.middle) + len(self.suffix)

    @property
    def single_specials(self) -> int:
        return len(self.prefix) + len(self.single_suffix)
