"""The texts of a row that holds a context and its responses, however its cells wrap them."""

from typing import NamedTuple, TypeGuard

from shards.readers.turns import Turn, as_objects, marked_turns, turn_of, turns_in, utterance_turns
from shards.text.columns.labels import label_parser
from shards.text.columns.mapping import Columns
from shards.text.read_stats import BadRecord
from shards.text.roles import ASSISTANTS, COLUMN_NAMES
from shards.text.tables.lists import as_list
from shards.text.tables.table import Row, cell_text

_ANSWER_KEYS = ("passage_text", *COLUMN_NAMES["text"], "answer", "response", "passage")


class Exchange(NamedTuple):
    context: list[str]
    responses: list[str]
    negatives: list[str]


def _is_plain(cell: object) -> TypeGuard[str]:
    """Most cells are one text, with nothing to unwrap."""
    return isinstance(cell, str) and not cell.startswith("[") and "__eo" not in cell


def texts_in(cell: object, what: str) -> list[str]:
    """An item may be a message, a passage with a title, or SQuAD's object with a list of texts."""
    if _is_plain(cell):
        return [cell_text(cell, what)]
    texts = []
    for item in as_list(cell):
        if isinstance(item, dict) and isinstance(item.get("text"), list):
            texts += [cell_text(text, what) for text in item["text"]]
        else:
            texts.append(turn_of(item).text if isinstance(item, dict) else cell_text(item, what))
    return [" ".join(turn.text for turn in turns) if (turns := utterance_turns(text)) else text for text in texts]


def _whole_conversation(cell: object, is_preference: bool) -> list[Turn] | None:
    """In preference data, each of the two responses may come with all the turns before it."""
    if isinstance(cell, str):
        return marked_turns(cell) if is_preference else None
    if isinstance(cell, list) and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in cell):
        return turns_in(cell)
    return None


def _labelled_passages(cell: object) -> list[tuple[str, bool]] | None:
    """Answers that each have a label, as MS MARCO's passages do, and whether each is right."""
    items = as_objects(cell) if isinstance(cell, dict) else cell
    if not items or not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    text, label = (next((key for key in keys if key in items[0]), "") for keys in (_ANSWER_KEYS, COLUMN_NAMES["label"]))
    if not text or not label:
        return None
    is_right = label_parser(label)
    try:
        labels = [is_right(item.get(label)) for item in items]
    except BadRecord:
        raise BadRecord(f"the {label} of each answer in a list must be 0 or 1") from None
    return [(cell_text(item.get(text), "a passage"), right) for item, right in zip(items, labels, strict=True)]


def _context(cell: object, is_preference: bool) -> list[str]:
    if _is_plain(cell) and not is_preference:
        return [cell_text(cell, "a turn")]
    if isinstance(cell, str) and (turns := marked_turns(cell) if is_preference else utterance_turns(cell)):
        return [turn.text for turn in turns]
    return [turn.text for turn in turns_in(as_list(cell)) or ()]


def exchange_of(row: Row, columns: Columns) -> Exchange:
    """The texts of a row that has the shape `pair`. A response that its label calls wrong is a negative."""
    is_preference = columns.used["response"] == ["chosen"]
    context = [text for cell in columns.cells(row, "context") for text in _context(cell, is_preference)]
    responses, negatives = list[str](), list[str]()
    for role, texts in (("response", responses), ("negatives", negatives)):
        for cell in columns.cells(row, role):
            if passages := _labelled_passages(cell):
                for text, is_selected in passages:
                    (texts if is_selected else negatives).append(text)
                continue
            turns = _whole_conversation(cell, is_preference)
            texts += (
                [turns[-1].text] if turns else texts_in(cell, "the response" if role == "response" else "a negative")
            )
            if turns and len(turns) > 1 and role == "response":
                before = [turn.text for turn in turns[:-1]]
                context = context + before if turns[0].speaker in ASSISTANTS else before
    negatives = [text for text in negatives if text.strip()]
    if columns.is_right is None or not columns.has_label(row):
        return Exchange(context, responses, negatives)
    label = columns.cell(row, "label")
    labels = label if isinstance(label, list) else [label] * len(responses)
    if len(labels) != len(responses):
        raise BadRecord(f"it has {len(labels)} labels for {len(responses)} responses")
    labelled = list(zip(responses, map(columns.is_right, labels), strict=True))
    right, wrong = ([text for text, is_right in labelled if is_right == wanted] for wanted in (True, False))
    return Exchange(context, right, wrong + negatives)
