"""What a task reader is, and the checks that every example passes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.settings import setting
from shards.text.files.inputs import InputFile
from shards.text.options import ReadOptions, clean_text
from shards.text.read_stats import BadRecord, ReadStats

# Each turn takes two tokens or more, so earlier ones lie beyond a context of 512.
MAX_TURNS = 256


class RowOptions(ReadOptions):
    heading = ReadOptions.heading

    skip_bad_rows: bool = setting(False, "Count and skip rows that cannot be used, instead of stopping at the first.")

    def redacted_id(self, name: str) -> str:
        """An id keeps its spelling unless a pattern matches."""
        return rest if self.redact and (rest := self.clean(name)) != clean_text(name) else name


class TaskOptions(RowOptions):
    heading = "validation"

    # Inputs may move, since their content is what a run remembers.
    answers: str | None = setting(None, "DSTC7: the TSV with a test file's right answers.", flag="FILE", runtime=True)
    candidates: str | None = setting(
        None, "One pool of candidates for all held-out examples.", flag="FILE", runtime=True
    )
    candidate_count: int | None = setting(
        None,
        "Draw this many candidates for a held-out example that lists none.",
        auto="the whole pool, or else 20",
        ge=2,
    )


@dataclass(frozen=True)
class Example:
    context: list[str]
    # The right answers: mostly one, but there may be several or none.
    responses: list[str]
    negatives: list[str] = field(default_factory=list)
    line: int = 0
    # Examples with the same value are held out together.
    dialogue: str = ""
    id: str = ""

    @property
    def is_out_of_scope(self) -> bool:
        """A question that FAQ data leaves unanswered on purpose."""
        return not self.responses and not self.negatives


@dataclass(frozen=True)
class TaskReader:
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, TaskOptions, ReadStats], Iterator[Example]]
    # The data set's makers drew its wrong candidates at random, so they are no hard negatives.
    has_random_negatives: bool = False


class TaskReadStats(ReadStats):
    def bad(self, path: Path, line: int, reason: str) -> None:
        if self.strict:
            raise UserError(f"{self.where(path, line)}: {reason}. Fix or remove it, or add --set skip_bad_rows=true.")
        super().bad(path, line, reason)


def are_questions(contexts: int, with_several_turns: int) -> bool:
    """Whether most contexts have one turn. A few stray lists do not turn FAQ data into conversations."""
    return contexts > 2 * with_several_turns


def wrong_ones(candidates: list[str], responses: list[str], clean: Callable[[str], str]) -> list[str]:
    """The negatives of a list of candidates, which must hold every right answer."""
    right, listed = set(map(clean, responses)), list(map(clean, candidates))
    if candidates and "" not in right and (absent := right.difference(listed)):
        raise BadRecord(f"the right answer '{min(absent)[:60]}' is not among the candidates, which must include it")
    return [text for text in listed if text not in right]


def cleaned(example: Example, clean: Callable[[str], str]) -> Example:
    context = [text for text in map(clean, example.context[-MAX_TURNS:]) if text]
    responses = list(dict.fromkeys(map(clean, example.responses)))
    negatives = [text for text in map(clean, example.negatives) if text not in responses]
    for name, texts in (("the context", context or [""]), ("the response", responses), ("a candidate", negatives)):
        if "" in texts:
            raise BadRecord(f"{name} is empty")
    return Example(context, responses, negatives, example.line, example.dialogue, example.id)


def opening_of(turns: list[str]) -> str:
    """Names a dialogue that has no id. Its first turn alone is too often a greeting."""
    return "\n".join(" ".join(turn.split()) for turn in turns[:2])
