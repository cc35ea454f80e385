"""The roles that a table's columns play, and the names by which columns and speakers are recognised."""

import re
from collections.abc import Callable, Mapping, Sequence

# Role by role, the columns that --columns names.
Named = Mapping[str, str]
# As in --columns label=none: no column has this role.
NONE = "none"
# As in --columns conversation=file: all rows of a file, or of a tab, are one conversation.
WHOLE_FILE = "file"
# A key that holds turns in some files, and rows in most.
NOT_ONLY_TURNS = "data"


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# These names are enough to give a column its role. The first that a table has is preferred.
COLUMN_NAMES: dict[str, tuple[str, ...]] = {
    "context": _names("context question q query prompt anchor input 질문 instruction"),
    "response": _names("response answer a positive reply output 답변"),
    "candidates": _names("candidates"),
    "negatives": _names("negatives negative hard_negatives"),
    "label": _names(
        "label labels gold_label is_correct correct is_right is_relevant relevant is_duplicate is_match is_answer "
        "is_positive is_selected correct? relevant? flag 라벨 레이블"
    ),
    "text": _names("text content body message utterance sentence"),
    "turns": _names("turns messages conversations dialog dialogue"),
    "conversation": _names(
        "conversation_id conversation conv_id dialogue_id dialog_id thread_id chat_id session_id ticket_id"
    ),
    "speaker": _names("speaker role sender author from user"),
    "time": _names("time timestamp created_at sent_at datetime date"),
    "id": _names("id _id"),
    "parent": _names("reply_to parent_id parent parentid thread_ts"),
}
# These may mean other things, so they give way to the names above.
OTHER_NAMES: dict[str, tuple[str, ...]] = {
    "context": _names(
        "questions queries prompts contexts inputs instructions question_text query_text input_text problem human "
        "user user_message user_input customer"
    ),
    "response": _names(
        "answers responses replies outputs pos positives positive_passages positive_ctxs chosen completion target "
        "targets target_text output_text answer_text response_text best_answer correct_answer solution assistant "
        "bot bot_response agent chosen_response ground_truth_utterance passage passages document"
    ),
    "negatives": _names(
        "neg hard_negative negative_passages negative_ctxs hard_negative_ctxs rejected distractors wrong_answer "
        "wrong_answers incorrect_answers incorrect_answer rejected_response negative_response negative_passage"
    ),
    "turns": _names("conversation utterances chat log thread contents data dialogs dialogues"),
    "conversation": _names("message_tree_id root"),
    "speaker": _names("author_id speaker_id sender_id user_id username speaker_idx"),
    "time": _names("created_utc turn turn_index turn_number utterance_idx"),
    "id": _names("message_id tweet_id comment_id post_id utterance_id ts"),
}
# In a chatbot's intents.json, the questions that share their responses.
PATTERNS = "patterns"
NUMBERED_NEGATIVE = re.compile(r"((hard_)?negative|neg|distractor|wrong_answer)_?\d+")
_REPLY_LINK = re.compile(
    r"(?!.*(user|author|name|text|body))(parent_\w*id|\w*(repl(y|ies|ied)|respon(se|ds)|answers?)_?to(_\w+)?)"
)
KNOWN_NAMES = frozenset(name for table in (COLUMN_NAMES, OTHER_NAMES) for names in table.values() for name in names)
ASSISTANTS = frozenset({"assistant", "gpt", "bot", "model", "ai", "chatgpt", "response", "/inst"})
_SPEAKER_ROLES = ASSISTANTS | {"user", "human", "system", "customer", "client", "agent", "operator", "action"}
# Scripts without spaces can hold a whole question in a few characters.
_SPEAKER_NAME = re.compile(r"(?:[0-9A-Za-zÀ-ӿ_.'#@-]{1,30}+ ?){1,3}(?<!\.)|\w{1,5}")


def _parts(role: str, written: str) -> list[str]:
    """`passage+question` names two columns, and `score:4+` a label with its right values."""
    return [written.partition(":")[0]] if role == "label" else written.split("+")


def column_numbers(named: Named) -> list[int]:
    parts = (part for role, written in named.items() for part in _parts(role, written))
    return [int(part) for part in parts if part.isdecimal() and len(part) < 9]


def _named_columns(role: str, header: Sequence[str], named: Named) -> list[str]:
    # pandas calls its columns 0, 1, 2, so numbers are names where the header has all of them.
    counts = not all(str(number) in header for number in column_numbers(named))
    by_number = {str(number): name for number, name in enumerate(header, 1)} if counts else {}
    if named[role] in header and named[role] not in by_number:
        return [named[role]]
    found = [by_number.get(part, part) for part in _parts(role, named[role])]
    return found if all(name in header for name in found) else []


def has_named_columns(header: Sequence[str], named: Named) -> bool:
    return all(
        written == NONE or (role, written) == ("conversation", WHOLE_FILE) or _named_columns(role, header, named)
        for role, written in named.items()
    )


def columns_for(role: str, header: Sequence[str], named: Named, others: bool = True) -> list[str]:
    """The columns that the user named for a role, or else those with a customary name, the likeliest first."""
    if role in named:
        return _named_columns(role, header, named)
    names = COLUMN_NAMES[role] + (OTHER_NAMES.get(role, ()) if others else ())
    names += tuple(
        name for name in header if role == "parent" and name not in names and _REPLY_LINK.fullmatch(name[:80])
    )
    taken = {name for other in named for name in _named_columns(other, header, named)}
    return [name for name in names if name in header and name not in taken]


def find_roles(header: Sequence[str], named: Named, *roles: str, others: bool = True) -> dict[str, list[str]]:
    """The likeliest column for each of `roles` that has one."""
    return {role: found[:1] for role in roles if (found := columns_for(role, header, named, others))}


def is_role(name: object) -> bool:
    return isinstance(name, str) and name.strip(" .:").casefold() in _SPEAKER_ROLES


def are_speakers(conversations: Sequence[Sequence[object]]) -> bool:
    """Tells `[speaker, text]` from `[question, answer]`: speakers are short, and are roles, recur or have capitals."""
    turns = [[str(name)[:100].strip(" :") for name in conversation] for conversation in conversations]
    names, longer = [name for names in turns for name in names], [names for names in turns if len(names) > 1]

    def nearly_all(fits: Callable[[str], object]) -> bool:
        return sum(bool(fits(name)) for name in names) >= 0.9 * len(names) > 0

    if nearly_all(lambda name: is_role(name) or name.isdecimal()):
        return True
    recurs = 2 * len(set(names)) <= len(names) or any(2 * len(set(each)) <= len(each) + 1 for each in longer)
    return bool(longer) and nearly_all(_SPEAKER_NAME.fullmatch) and (recurs or nearly_all(str.istitle))
