"""What the rows of a table hold: a context with its responses, a conversation, or prose."""

import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Literal

from polyenc_core.errors import UserError
from shards.readers.turns import Turn, marked_turns, turns_in
from shards.text.columns.labels import is_number_or_boolean, label_text
from shards.text.columns.mapping import Columns, choose_one, holds_lists, holds_text, mapped_columns, sample
from shards.text.columns.missing import conversation_advice
from shards.text.files.inputs import InputFile
from shards.text.read_stats import BadRecord
from shards.text.roles import (
    ASSISTANTS,
    COLUMN_NAMES,
    NONE,
    NOT_ONLY_TURNS,
    NUMBERED_NEGATIVE,
    PATTERNS,
    Named,
    columns_for,
    find_roles,
    has_named_columns,
)
from shards.text.tables.lists import as_list, spelled_list
from shards.text.tables.table import Row, Table

Shape = Literal["pair", "turns", "text"]
# Beside a text, one of these is the answer to it in a file for fine-tuning.
INTENT_NAMES = ("intent", "category", "label_text", "intent_name", "label_name")
# These too, if they hold names.
_CLASS_NAMES = ("label", "labels", "class", "tag", "라벨", "레이블")
# Such a column holds sentences in some tables, and names or ids in others.
_OFTEN_NAMES = ("user", "human", "customer", "agent", "assistant", "bot", "document")
_HISTORY_NAMES = ("history", "chat_history")
_LONGEST_MEAN_TURN = 300


def _suits(table: Table, name: str, role: str) -> bool:
    """Whether a column whose name may mean other things holds what the role needs."""
    cells = [cell for row in table.head if (cell := row.get(name))]
    if name in _OFTEN_NAMES:
        return sum(len(str(cell).split()) for cell in cells) >= 3 * len(cells) > 0
    # Several questions in a row are no conversation.
    return holds_text(table, name) and not (
        role == "context" and (holds_lists(table, name) or dict in map(type, cells))
    )


def _fitting(role: str, table: Table, named: Named) -> list[str]:
    if role == "context" and role not in named and {PATTERNS, "responses"} <= set(table.header):
        return [PATTERNS]
    found = columns_for(role, table.header, named)
    return [name for name in found if role in named or name in COLUMN_NAMES[role] or _suits(table, name, role)]


def _first_turns(table: Table, name: str) -> list[list[Turn]]:
    """Of the first rows, the conversations that a column holds."""
    found = []
    for row in table.head[:20]:
        with suppress(BadRecord):
            cell = spelled_list(row.get(name)) or row.get(name)
            found.append(marked_turns(cell) if isinstance(cell, str) else turns_in(cell))
    return [turns for turns in found if turns]


def _objects_in(cell: object) -> list[Row]:
    return [item for item in cell if isinstance(item, dict)] if isinstance(cell, list) else []


def _has_objects_without_speakers(cell: object) -> bool:
    return any(item.keys().isdisjoint(COLUMN_NAMES["speaker"]) for item in _objects_in(cell))


def _turns_column(table: Table, named: Named) -> list[str]:
    if "turns" in named:
        return columns_for("turns", table.header, named)
    if plain := columns_for("turns", table.header, named, others=False):
        return plain[:1] if not table.name or _first_turns(table, plain[0]) else []  # A list in a file may be anything.
    texts = columns_for("text", table.header, named)[:1]
    others = texts if "text" in named else columns_for("turns", table.header, named) + texts
    # Beside prose, a list must name its speakers to be a conversation.
    is_alone = not texts or holds_lists(table, texts[0])
    if any(_has_objects_without_speakers(row.get(NOT_ONLY_TURNS)) for row in table.head):
        others = [name for name in others if name != NOT_ONLY_TURNS]
    return [
        name
        for name in others
        if 2 * len(found := _first_turns(table, name)) > len(table.head[:20])
        and (is_alone or name in texts or found[0][0].speaker)
    ][:1]


def _is_preference(table: Table, named: Named) -> bool:
    return "response" not in named and "chosen" in _fitting("response", table, named) and "rejected" in table.header


def _is_answered_apart(table: Table, turns: str, response: str) -> bool:
    """Whether the turns are only the prompt, with their response in another column."""
    last = [found[-1] for found in _first_turns(table, turns)]
    responses = {str(row.get(response)) for row in table.head}
    return bool(last) and not any(turn.speaker in ASSISTANTS or turn.text in responses for turn in last)


def _other_context(table: Table, named: Named, response: str) -> list[str]:
    """The context of a table in which no column has a context's name."""
    turns = _turns_column(table, named)
    if turns and (response == "chosen" or "response" in named or _is_answered_apart(table, turns[0], response)):
        return turns
    return [] if turns else [name for name in columns_for("text", table.header, named) if name != response][:1]


def _responses(table: Table, named: Named) -> list[str]:
    if _is_preference(table, named):
        return ["chosen"]
    if found := _fitting("response", table, named):
        return found
    if {"context", "utterance"} <= set(table.header):  # As in Ubuntu's files.
        return ["utterance"]
    labels = columns_for("label", table.header, named)
    if labels and {"question", "query"}.intersection(table.header) and "text" not in named:  # WikiQA, QNLI
        names = ["sentence"] if holds_text(table, labels[0]) else ["sentence", "text"]
        return [name for name in names if name in table.header][:1]
    return []


def _intent_columns(table: Table, named: Named) -> list[str]:
    """The column that names each text's intent, if there is one. Beside a question or in a chat, a label is none."""
    found = [name for name in INTENT_NAMES if name in table.header]
    others = find_roles(table.header, named, "context", "speaker", "parent", others=False)
    for name in _CLASS_NAMES if not others and "label" not in named else ():
        cells = [cell for row in table.head for cell in as_list(row.get(name))]
        if any(isinstance(cell, str) and cell.strip() and not is_number_or_boolean(label_text(cell)) for cell in cells):
            found.append(name)
    return found[:1]


def shape_of(table: Table, named: Named, for_task: bool) -> Shape | None:
    """Rows may fit several shapes. A task prefers pairs to turns, and has no use for prose."""
    header = table.header
    if not has_named_columns(header, named):
        return None
    plain = {role for role in COLUMN_NAMES if columns_for(role, header, named, others=False)}
    responses = _responses(table, named)
    contexts = _fitting("context", table, named)
    is_pair = bool(responses) and bool(contexts or _other_context(table, named, responses[0]))
    if "turns" in named and "turns" in plain and "response" not in named:
        return "turns"
    if named.keys() & {"context", "response"}:
        return "pair" if is_pair else None
    turns = _turns_column(table, named)
    if "text" in named:
        return "turns" if turns == columns_for("text", header, named) else "text"
    if _is_preference(table, named) and (is_pair or _first_turns(table, "chosen")):
        return "pair"
    if {"context", "response"} <= plain and (for_task or "turns" not in plain):
        return "pair"
    if contexts and turns and turns == responses[:1]:
        return "pair"  # Ubuntu's utterance has the marks of a conversation, and is only its last turn.
    if turns:
        return "pair" if is_pair and not contexts and "response" in plain else "turns"
    if {"conversation", "text"} <= plain and for_task:
        return None  # A chat export.
    if "text" not in plain:
        return "pair" if is_pair else None
    is_reply = is_pair and responses[0] in ("response", "reply", "utterance", "sentence", "text")
    # Reviews of which a few got a reply are prose.
    is_reply = is_reply and 2 * sum(bool(row.get(responses[0])) for row in table.head) > len(table.head)
    if is_pair and (for_task or is_reply) and holds_text(table, responses[0]):
        return "pair"
    return "pair" if for_task and _intent_columns(table, named) else "text"


def _context_columns(source: InputFile, table: Table, response: str) -> list[str]:
    named = source.options.named_columns
    fitting = _fitting("context", table, named)
    if "context" in named:
        return fitting
    if not fitting:
        return _other_context(table, named, response)
    history = [name for name in _HISTORY_NAMES if name in table.header and holds_lists(table, name)][:1]
    others = [name for name in fitting if name != "instruction" and name in COLUMN_NAMES["context"]]
    if "instruction" not in fitting or not others:
        return history + choose_one(source, table, "context", fitting)
    values, _ = sample(table, ["instruction", others[0]], watched=["instruction"])
    if len(set(values["instruction"])) == 1 < len(values["instruction"]) and all(values[others[0]]):
        return history + choose_one(source, table, "context", others)
    # A long context loses its beginning, so Dolly's passage goes before the instruction.
    passage = [name for name in others if name == "context"]
    given = choose_one(source, table, "context", others[len(passage) :])
    return [*history, *passage, "instruction", *given]


def _check_not_a_choice(source: InputFile, table: Table, response: str) -> None:
    """A multiple-choice question's answer is a letter or a number, which only points to the response."""
    listed: list[str] = [name for name in ("choices", "options", "endings") if name in table.header]
    choices = listed or [name for name in table.header if re.fullmatch(r"op[a-e]|(option|choice)_?\w|[a-e]", name)]
    if not (listed or len(choices) > 2) or not table.head:
        return
    answers = [(str(answer), row) for row in table.head for answer in as_list(row.get(response))]
    are_pointers = all(re.fullmatch(r"\(?[A-Ja-j\d]\)?", answer) for answer, _ in answers)
    are_spelled_out = all(
        any(answer in map(str, as_list(row.get(name))) for name in choices) for answer, row in answers
    )
    if are_pointers and not are_spelled_out:
        raise UserError(
            f"{source.path}: the column {response} only points to the right choice in {', '.join(choices)}. Convert "
            'it to JSON Lines, with {"context": "...", "response": "...", "candidates": ["...", "..."]} on each line.'
        )


def _check_not_a_tree(source: InputFile, table: Table) -> None:
    """Replies that hold their replies would be read one level deep."""
    named = source.options.named_columns
    for name in table.header if named.keys().isdisjoint({"text", "turns"}) else ():
        if any(isinstance(item.get(name), list) for row in table.head for item in _objects_in(row.get(name))):
            raise UserError(
                f"{source.path} is not a known format: its {name} hold {name} in turn. Convert it to JSON Lines, with "
                '{"id": "...", "parent": "...", "text": "..."} for each message.'
            )


def _pair_columns(source: InputFile, table: Table, for_task: bool) -> Columns:
    named = source.options.named_columns
    fitting = _responses(table, named) or _intent_columns(table, named)
    _check_not_a_choice(source, table, fitting[0])
    response = choose_one(source, table, "response", fitting)
    used = {"context": _context_columns(source, table, response[0]), "response": response}
    negatives = _fitting("negatives", table, named)
    if "negatives" not in named:
        negatives += filter(NUMBERED_NEGATIVE.fullmatch, table.header)
    used["negatives"] = negatives
    used |= find_roles(table.header, named, "candidates", "id", others=False)
    used["conversation"] = [
        name for name in columns_for("conversation", table.header, named) if name not in used["context"]
    ][:1]
    used = {role: names for role, names in used.items() if names}

    def context_of(row: Row) -> Hashable:
        return str([row.get(name) for name in used.get("context", ())])

    # Beside label_text, a label is the same class as a number.
    is_class_name = response[0] in ("label_text", "label_name")
    columns = mapped_columns(source, table, used, None if is_class_name else context_of)
    if not for_task:
        for role in ("negatives", "candidates", "id", "conversation"):
            columns.listed.difference_update(columns.used.pop(role, ()))
    return columns


def _seems_a_chat(table: Table, text: str) -> bool:
    """A few speakers who take turns at short texts."""
    speakers = [str(row.get(name)) for name in columns_for("speaker", table.header, {})[:1] for row in table.head]
    length = sum(len(str(row.get(text))) for row in table.head)
    return 1 < len(set(speakers)) <= len(speakers) / 2 and length < _LONGEST_MEAN_TURN * len(speakers)


def choose_columns(source: InputFile, table: Table, shape: Shape, for_task: bool) -> Columns:
    named = source.options.named_columns
    _check_not_a_tree(source, table)
    if shape == "pair":
        return _pair_columns(source, table, for_task)
    if shape == "text":
        text = choose_one(source, table, "text", columns_for("text", table.header, named))
        if named.get("speaker", NONE) != NONE or ("text" not in named and _seems_a_chat(table, text[0])):
            as_prose = f"To read each row as prose, give only --columns text={text[0]}."
            raise UserError(f"{source.path} {conversation_advice(source)} {as_prose}")
        return mapped_columns(source, table, {"text": text})
    name = _turns_column(table, named)[0]

    def context_of(row: Row) -> Hashable:
        with suppress(BadRecord):
            return tuple((turns_in(spelled_list(row.get(name)) or row.get(name)) or [])[:-1])
        return None

    return mapped_columns(source, table, {"turns": [name]}, context_of)
