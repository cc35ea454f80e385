"""`polyenc.read_candidates`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import Field

from finetune.data import candidates
from finetune.data.examples import RowOptions
from finetune.data.faq import field_names
from polyenc.api.arguments import CandidateArguments, Given, with_keywords
from polyenc.api.command_line import read_here


class _Arguments(CandidateArguments):
    fields: str | Sequence[str] | None = Field(default=None, description="The columns that each result carries.")


@with_keywords(_Arguments, RowOptions)
def read_candidates(given: Given) -> dict[Any, str]:
    """Candidates by their ids, as `polyenc index` reads them, for `Ranker.index`. FAQ data keeps its questions."""
    fields = given.pop("fields", None)
    read = partial(
        candidates.read_candidates, with_questions=True, fields=() if fields is None else field_names(fields)
    )
    return read_here(read, RowOptions, given, "candidates")
