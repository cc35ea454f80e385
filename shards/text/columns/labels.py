"""Columns that say whether a row's response is right, and how to tell them from topics and votes."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Literal

from shards.text.options import column_key
from shards.text.read_stats import BadRecord
from shards.text.roles import COLUMN_NAMES

# Use the column as the label, stop and ask, or list it as unused.
LabelAction = Literal["use", "ask", "list"]
IsRight = Callable[[object], bool]

_SPELLINGS = (
    "1/0 1/-1 true/false t/f yes/no y/n correct/incorrect right/wrong positive/negative pos/neg relevant/irrelevant "
    "relevant/not_relevant good/bad match/no_match duplicate/not_duplicate accepted/rejected approved/rejected "
    "chosen/rejected helpful/unhelpful helpful/not_helpful thumbs_up/thumbs_down like/dislike pass/fail "
    "ja/nein oui/non richtig/falsch 예/아니오 是/否"
)
_RIGHT, _WRONG = (set(side) for side in zip(*(pair.split("/") for pair in _SPELLINGS.split()), strict=True))
_INFERENCE = {"entailment", "not_entailment", "contradiction"}
_SCORES = re.compile(
    r"((sim|similarity|relevance|relatedness|match)_?)?scores?|sim|similarity|relevance|relevancy|rel|relatedness"
    r"|target|y|quality|verdict|judge?ment|accepted|is_accepted|chosen|selected|rejected|match|duplicate"
)
# In such a column, a 1 marks a wrong row.
_MARKS_WRONG_ROWS = re.compile(r"(is_)?(wrong|incorrect|negative|bad|rejected|irrelevant|impossible)\??")
_LOOKS_LIKE_ONE = re.compile(r"label|score|rating|^rank$|grade|reward|relevan|correct|similar|helpful|approved|^gold$")
_ABOUT_SOMETHING_ELSE = re.compile("sentiment|emotion|topic|toxic|categor|intent|spam|lang")
# Beside these columns, a label is never a topic.
_PAIR_COLUMNS = {"context", "hypothesis", "sentence2", "sentence_b", "question2"}
_HIGHEST_GRADE = 5
# Unlike is_correct, these may as well hold a topic.
_VAGUE_LABELS = ("label", "labels", "gold_label", "flag", "라벨", "레이블")


def _number(value: str) -> float | None:
    try:
        number = float(value.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def label_text(cell: object) -> str:
    """One spelling for 1, 1.0 and " 1", and for True and "true"."""
    text = "" if cell is None or cell != cell else str(cell).strip()  # NaN differs from itself.
    number = _number(text)
    return column_key(text) if number is None else f"{number + 0:.12g}"


def truth(value: str) -> bool | None:
    return True if value in _RIGHT else False if value in _WRONG else None


def is_plain_value(value: str) -> bool:
    """A number, a yes or a no, as opposed to a text."""
    return truth(value) is not None or _number(value) is not None


def is_number_or_boolean(value: str) -> bool:
    return value in ("true", "false") or _number(value) is not None


def looks_like_a_label(name: str) -> bool:
    is_known = name in COLUMN_NAMES["label"] or _SCORES.fullmatch(name) or _MARKS_WRONG_ROWS.fullmatch(name)
    return bool(is_known or _LOOKS_LIKE_ONE.search(name))


def right_value(name: str, values: Sequence[str]) -> str | None:
    """The value to advise where a label's 1 or true does not mean right."""
    if _MARKS_WRONG_ROWS.fullmatch(name):
        return next((value for value in values if truth(value) is False), None)
    distinct = set(values)
    return max(distinct) if len(distinct) == 2 and "" in distinct and truth(max(distinct)) is not False else None


def _tells_responses_apart(values: Sequence[str], contexts: Sequence[Hashable], counts_gaps: bool = False) -> bool:
    """Whether one context often comes with different values, as it does with a label and not with a topic."""
    seen: dict[Hashable, set[str]] = {}
    for context, value in zip(contexts, values, strict=True):
        seen.setdefault(context, set()).update([value] if value or counts_gaps else [])
    return sum(len(seen[context]) > 1 for context in contexts) >= 0.2 * len(contexts)


def _has_many_lone_zeros(values: Sequence[str], contexts: Sequence[Hashable]) -> bool:
    """Wrong responses mostly share their context with a right one. The contexts of topic 0 are not shared."""
    zeros, ones = ({context for context, value in zip(contexts, values, strict=True) if value == bit} for bit in "01")
    return zeros.isdisjoint(ones) and values.count("0") > max(1, len(values) / 5)


def classify_label_column(
    name: str, cells: Sequence[str], contexts: Sequence[Hashable], header: Sequence[str]
) -> LabelAction:
    """What to do with a column that has no role yet, given its `label_text`s and each row's context."""
    values = [value for value in cells if value]
    distinct = set(values)
    truths = set(map(truth, distinct))
    is_label, is_score = name in COLUMN_NAMES["label"], bool(_SCORES.fullmatch(name)) or name.isdecimal()
    labels_pairs = is_label and bool(_PAIR_COLUMNS.intersection(header))
    if not values:
        return "list"
    has_contexts = any(contexts)
    # Ubuntu's label is called flag, and a flag in other tables may mean anything.
    if name == "flag" and not labels_pairs and not (has_contexts and _tells_responses_apart(cells, contexts)):
        return "list"
    if is_label and None not in truths and not {"0", "-1"} <= distinct:
        may_be_topics = name in _VAGUE_LABELS and not labels_pairs and distinct <= {"0", "1"}
        return "ask" if may_be_topics and _has_many_lone_zeros(cells, contexts) else "use"
    says_right_or_wrong = (is_label and name not in _VAGUE_LABELS) or _MARKS_WRONG_ROWS.fullmatch(name)
    is_likely = is_score or (looks_like_a_label(name) and not _ABOUT_SOMETHING_ELSE.search(name))
    if truths == {True, False} and len(distinct) == 2:
        return "ask" if is_likely or _tells_responses_apart(cells, contexts) else "list"
    is_mark_or_gap = len(distinct) == 1 and "" in cells and len(values[0]) < 5 and not name.isdecimal()
    if (says_right_or_wrong and truths != {False}) or (is_likely and (is_mark_or_gap or distinct == {"o", "x"})):
        return "ask"
    if not (is_score or looks_like_a_label(name)):
        # Two values, or a mark and a gap, for the responses to one context.
        is_split = len(set(cells)) == 2 and has_contexts and _tells_responses_apart(cells, contexts, counts_gaps=True)
        return "ask" if is_split else "list"

    numbers = [number for value in distinct if (number := _number(value)) is not None]
    is_numeric = len(numbers) == len(distinct)
    has_low_fractions = is_numeric and not all(map(float.is_integer, numbers)) and min(numbers) < max(numbers) / 2
    has_grades = is_numeric and min(numbers) >= 0 and max(numbers) <= _HIGHEST_GRADE
    # A label with a few typing errors. Topics, by contrast, are mostly sorted.
    is_nearly_binary = sum(truth(value) is not None for value in values) >= 0.9 * len(values) and len(
        list(itertools.groupby(values))
    ) > len(distinct)
    if (
        (labels_pairs and is_numeric)
        or distinct & _INFERENCE
        or (is_label and is_nearly_binary)
        or ((is_label or is_score) and has_low_fractions)
        or (name.startswith("rel") and has_grades and "0" in distinct)
        or ((is_label or has_grades or has_low_fractions) and _tells_responses_apart(cells, contexts))
    ):
        return "ask"
    return "list"


def is_binary_or_fraction(values: Sequence[str]) -> bool:
    numbers = (_number(value) for value in values if value and truth(value) is None)
    return all(number is not None and 0 <= number <= 1 for number in numbers)


def label_parser(name: str, right: str = "", gaps_are_wrong: bool = False) -> IsRight:
    """Reads a label's cell. `right` is the right value, or the least one as in `4+`. Fractions are right from 0.5."""
    right = re.sub(r"^_(?=\d)", "-", right)  # As a column's name, it has lost its hyphens.
    least, wanted = _number(right.removesuffix("+")) if right.endswith("+") else None, label_text(right)

    def is_right(cell: object) -> bool:
        value = label_text(cell)
        number = _number(value)
        if (value or gaps_are_wrong) and right and least is None:
            return value == wanted
        if number is not None and (least is not None or 0 <= number <= 1):
            return number >= (0.5 if least is None else least)
        if not right and truth(value) is not None:
            return bool(truth(value))
        found = f"'{value[:20]}'" if value else "empty"
        gaps = "" if value or right else f"; if only the right rows have a value, add label={name}:VALUE"
        raise BadRecord(
            f"the label is {found}, not {'a number' if right else '0 or 1'} "
            f"(if the column {name} does not say which rows are right, add label=none to --columns{gaps})"
        )

    return is_right
