"""A block: one WebDataset sample, with many tokenized documents of one source. See docs/reference/formats.md."""

import io
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints

MEMBERS = ("tokens", "lengths", "parents", "pairs")


def concatenated_ranges(starts: Ints, lengths: Ints) -> Ints:
    """The numbers of each range `[start, start + length)`, one range after the other.

    >>> concatenated_ranges(np.array([10, 0, 5]), np.array([3, 1, 2])).tolist()
    [10, 11, 12, 0, 5, 6]
    """
    ends = lengths.cumsum()
    numbers: Ints = np.repeat(starts - ends + lengths, lengths)
    numbers += np.arange(len(numbers))
    return numbers


def truncated_lengths(context: Ints, label: Ints, budget: int) -> tuple[Ints, Ints]:
    """How much of each side fits: the label gets up to half, and the context the rest.

    The rule is applied after a false label has been put in, so that no length tells that it is false.
    """
    label = np.minimum(label, budget // 2)
    return np.minimum(context, budget - label), label


def _read_array(content: bytes) -> NDArray[Any]:
    """A view of the bytes. `np.load` would allocate whatever the header asks for."""
    file = io.BytesIO(content)
    np.lib.format.read_magic(file)
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.kind not in "iu" or dtype.itemsize > 4 or by_column:
        raise ValueError("an array does not hold rows of integers")
    return np.frombuffer(content, dtype, offset=file.tell()).reshape(shape)


def _within(values: NDArray[Any], low: int, high: int) -> bool:
    return bool(values.size and low <= values.min() and values.max() < high)


@dataclass(frozen=True)
class Block:
    tokens: NDArray[Any]  # Every text's tokens, one text after the other.
    lengths: Ints  # [texts]
    parents: Ints  # [texts]: the text that this one follows, or -1.
    pairs: Ints  # [pairs, 3]: the label's text, the tokens of context before it, and its document.

    def pair_lengths(self, budget: int) -> Ints:
        """Without special tokens."""
        context, label = truncated_lengths(self.pairs[:, 1], self.lengths[self.pairs[:, 0]], budget)
        return context + label

    def check(self, vocab_size: int, budget: int) -> None:
        """Raise `ValueError` unless the tables fit each other, so that laying out pairs can trust them."""
        texts = len(self.lengths)
        if not (
            self.tokens.shape == (self.lengths.sum(),)
            and self.lengths.shape == self.parents.shape == (texts,)
            and self.pairs.shape[1:] == (3,)
            and _within(self.tokens, 0, vocab_size)
            and _within(self.lengths, 0, 2 * budget)
            and self.parents.min() >= -1
            and (self.parents < np.arange(texts)).all()
            and _within(self.pairs[:, 0], 0, texts)
            and _within(self.pairs[:, 1], 1, budget + 1)
        ):
            raise ValueError("its tables do not fit each other")

    def to_sample(self) -> dict[str, bytes]:
        sample = {}
        for name in MEMBERS:
            array: NDArray[Any] = getattr(self, name)
            narrowest = np.min_scalar_type(-int(array.max()) - 2 if name == "parents" else int(array.max()))
            buffer = io.BytesIO()
            np.save(buffer, array.astype(narrowest))
            sample[f"{name}.npy"] = buffer.getvalue()
        return sample

    @classmethod
    def from_sample(cls, sample: dict[str, bytes]) -> Self:
        tokens, *tables = (_read_array(sample[f"{name}.npy"]) for name in MEMBERS)
        return cls(tokens, *(table.astype(np.int64) for table in tables))
