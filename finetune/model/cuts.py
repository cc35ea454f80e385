"""Saying how many texts are longer than the model reads."""

import numpy as np

from finetune.model.texts import TextFormat
from finetune.ragged import Ragged
from polyenc_core.arrays import Ints
from polyenc_core.console import warn

MANY = 0.05


def _warn(where: object, lengths: Ints, noun: str, end: str, limit: int) -> None:
    if (cut := int((lengths > limit).sum())) > MANY * len(lengths):
        warn(
            f"{cut:,} of the {len(lengths):,} {noun}s of {where} ({cut / len(lengths):.0%}) are cut to their {end} "
            f"{limit} tokens. To read more of them, train with a higher --max-{noun}-tokens."
        )


def warn_of_cut_candidates(where: object, text_format: TextFormat, lengths: Ints) -> None:
    _warn(where, lengths, "candidate", "first", text_format.max_candidate_tokens)


def warn_of_cuts(where: object, text_format: TextFormat, tokens: Ragged, contexts: Ragged, *candidates: Ints) -> None:
    """`contexts` holds each context's turns, and `candidates` the other texts, as rows of `tokens`."""
    lengths = tokens.lengths
    # A separator stands between two turns.
    joined = np.add.reduceat(lengths[contexts.values] + 1, contexts.bounds[:-1]) - 1
    _warn(where, joined, "context", "last", text_format.max_context_tokens)
    warn_of_cut_candidates(where, text_format, lengths[np.unique(np.concatenate(candidates))])
