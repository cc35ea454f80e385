"""From a request's body to its context, in bounded time."""

import time
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import regex
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from finetune.search.ranker import DEFAULT_TOP
from polyenc.answering import NO_CONTEXT, turns_of
from polyenc_core.errors import UserError, suggestion
from shards.text.options import clean_text
from shards.text.redaction import as_substitution

_REDACT_SECONDS = 2


class RankRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        json_schema_extra={"examples": [{"context": "How do I reset my password?", "top": 3}]},
    )

    context: str | Annotated[list[str | dict[str, Any]], Field(fail_fast=True)] = Field(
        description="A text, or turns with the oldest first."
    )
    top: int | None = Field(default=None, ge=1, description=f"The most results. Default: {DEFAULT_TOP}.")
    where: dict[str, str | int | list[str | int]] = Field(
        default={}, description="Rank only the rows whose fields have these values, or one of a list."
    )
    min_score: float | None = Field(default=None, description="Give no result with a lower score.")
    min_confidence: float | None = Field(
        default=None, ge=0, le=1, description="Give no result that is less likely than this to be right."
    )


def _parsed(body: bytes, max_top: int) -> RankRequest:
    """Whatever its content type, so that a bare `curl -d` works."""
    try:
        asked = RankRequest.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # A misspelt key is also a missing one.
        problem = max(error.errors(), key=lambda found: found["type"] == "extra_forbidden")
        key = str(problem["loc"][0])[:100] if problem["loc"] else None
        if problem["type"] == "extra_forbidden":
            raise UserError(f"There is no key '{key}'. {suggestion(str(key), RankRequest.model_fields)}") from None
        if key is None:
            raise UserError(f'{problem["msg"]}. Send JSON in UTF-8, such as {{"context": "hi"}}.') from None
        if key == "context":
            raise UserError(NO_CONTEXT) from None
        raise UserError(f"{key}: {problem['msg']}.") from None
    if asked.top and asked.top > max_top:
        raise UserError(f"top is above this server's limit. Ask for {max_top:,} or fewer.")
    return asked


def _redacted(substitutions: Sequence[tuple[regex.Pattern[str], str]], deadline: float, text: str) -> str:
    for pattern, replacement in substitutions:
        text = pattern.sub(replacement, text, concurrent=True, timeout=max(0, deadline - time.monotonic()))
    return text


class RequestReader:
    def __init__(self, patterns: Sequence[str], max_top: int) -> None:
        substitutions = (as_substitution(unicodedata.normalize("NFC", pattern)) for pattern in patterns)
        # Unlike `re`, `regex` has a time limit, and releases the GIL while a pattern backtracks.
        self._substitutions = [(regex.compile(search), replacement) for search, replacement in substitutions]
        self._max_top = max_top

    def __call__(self, body: bytes) -> tuple[RankRequest, list[str]]:
        """The request, and its redacted turns."""
        asked = _parsed(body, self._max_top)
        redact = partial(_redacted, self._substitutions, time.monotonic() + _REDACT_SECONDS)
        try:
            # Twice, as in `ReadOptions.clean`.
            return asked, turns_of(asked.context, lambda text: redact(clean_text(redact(text))))
        except TimeoutError:
            raise UserError("The context takes too long to redact. Send only the conversation's last turns.") from None
