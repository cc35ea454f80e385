"""The turns of a conversation, from a list of messages or from a text with marks between them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shards.text.options import ReadOptions
from shards.text.read_stats import BadRecord
from shards.text.roles import ASSISTANTS, COLUMN_NAMES, is_role
from shards.text.tables.table import cell_text, name_text

# Prompts and the traffic with tools are context, and no part of the talk.
CONTEXT_ROLES = frozenset(
    {"system", "developer", "tool", "function", "ipython", "observation"}
    | {"tool_call", "tool_response", "tool_result", "function_call", "function_response"}
)
_TEXT_KEYS = (*COLUMN_NAMES["text"], "value", "parts")
_SPEAKER_KEYS = (*COLUMN_NAMES["speaker"], "agent", "id")
_LANGCHAIN_SPEAKERS = ("system", "human", "ai", "tool")
_TOOL_KEYS = ("tool_calls", "function_call", "functionCall", "tool_call_id")
_TOOL_TYPE = re.compile("tool|function|_call")
_TOOL_TEXT = re.compile(r"\s*(<(tool_call|tool_response|function_?call)>|\[TOOL_CALLS\])")
_MARK = re.compile(
    r"(?:^|\n|###) ?(Human|User|USER|Assistant|ASSISTANT|System|SYSTEM|Bot|AI):|### (Instruction|Input|Response):"
    r"|<\|im_start\|>(\w+)|<\|start_header_id\|>(\w+)<\|end_header_id\|>|<start_of_turn>(\w+)"
    r"|<\|(user|assistant|system)\|>|<(human|bot)>:|\[(/?INST)\]"
)
_OPENING = re.compile(r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|Below is an instruction[^#]{0,300})?\s*")
_END_MARKS = re.compile(r"</?s>|<\|(?:im_end|eot_id|end|endoftext)\|>|<end_of_turn>|<</?SYS>>")
_NAMED_LINE = re.compile(r"(?m)^[ \t]*([^\s:][^:\n]{0,29}): ")


class Turn(NamedTuple):
    text: str
    # False for a turn that is only ever context.
    is_spoken: bool = True
    speaker: str = ""


def _content(value: object, depth: int = 0) -> str:
    """A message may be split into typed parts. Images and hidden reasoning have no text of the talk."""
    if isinstance(value, list) and depth < 5:
        return " ".join(_content(part, depth + 1) for part in value)
    if isinstance(value, dict) and depth < 5:
        if depth and "text" not in str(value.get("type", "text")):
            return ""
        return _content(next((value[key] for key in _TEXT_KEYS if value.get(key) is not None), None), depth + 1)
    return cell_text(value, "a turn")


def _uses_tool(message: dict[str, Any]) -> bool:
    content = message.get("content") or message.get("parts")
    parts = [message, *(part for part in (content if isinstance(content, list) else ()) if isinstance(part, dict))]
    return any(any(map(part.get, _TOOL_KEYS)) or _TOOL_TYPE.search(name_text(part.get("type"))) for part in parts)


def turn_of(message: object) -> Turn:
    if not isinstance(message, dict):
        return Turn(cell_text(message, "a turn"))
    role, text = message.get("role"), message.get("content")
    if len(message) == 2 and type(role) is str and type(text) is str:  # Most messages, which need no search.
        return Turn(cell_text(text, "a turn"), not _TOOL_TEXT.match(text), role.strip().casefold())
    uses_tool, has_text = _uses_tool(message), any(key in message for key in _TEXT_KEYS)
    if not (has_text or uses_tool or message.get("type") == "reasoning" or message.get("refusal")):
        raise BadRecord(f"a turn has no content or text; its keys are: {', '.join(map(str, message))[:200]}")
    speaker = next((message[key] for key in _SPEAKER_KEYS if message.get(key) is not None), "")
    speaker = name_text(speaker.get("role") if isinstance(speaker, dict) else speaker)
    if message.get("type") in _LANGCHAIN_SPEAKERS and not any(map(message.get, COLUMN_NAMES["speaker"])):
        speaker = message["type"]
    text = _content(message) or name_text(message.get("refusal"))
    # OpenAI's files for fine-tuning give a weight of 0 to a turn that must not be learnt.
    is_wrong = message.get("weight") == 0 or message.get("label") is False
    return Turn(text, not (uses_tool or is_wrong or _TOOL_TEXT.match(text)), speaker.strip().casefold())


def _messages(value: Sequence[Any]) -> Iterator[Any]:
    """ParlAI and LLaMA-Factory keep turns in lists of two, and others in objects with a key for each speaker."""
    if len(value) > 1 and all(isinstance(item, list) and any(map(is_role, item)) for item in value):
        raise BadRecord('its turns are lists that hold speakers; write each as [speaker, text], or as "text" alone')
    for item in value:
        if isinstance(item, dict) and item.keys().isdisjoint(_TEXT_KEYS) and item.keys() & {"human", "user"}:
            speakers = [key for key in ("human", "user", *sorted(ASSISTANTS)) if key in item]
            yield from [{"role": key, "content": item[key]} for key in speakers] if len(speakers) == 2 else [item]
        else:
            yield from item if isinstance(item, list) else [item]


def utterance_turns(text: str) -> list[Turn] | None:
    """Ubuntu ends an utterance with __eou__ and a turn with __eot__. DailyDialog has only the first."""
    if "__eo" not in text:
        return None
    marks = text.count("__eou__") + text.count("__eot__")
    if not text.rstrip().endswith(("__eou__", "__eot__")) and marks < max(1, len(text) / 300):
        return None  # A text about these marks.
    turns = text.replace("__eou__", " ").split("__eot__") if "__eot__" in text else text.split("__eou__")
    return [Turn(turn) for turn in turns if turn.strip()]


def marked_turns(text: str) -> list[Turn] | None:
    """The turns of a text with __eou__, `Human:` and `Assistant:`, or a chat template's marks."""
    opening = _OPENING.match(text)
    rest = text[opening.end() if opening else 0 :]
    if not _MARK.match(rest):
        return utterance_turns(text)
    marks = list(_MARK.finditer(rest))
    ends = [mark.start() for mark in marks[1:]] + [len(rest)]
    speakers = [mark[mark.lastindex or 0].casefold() for mark in marks]
    texts = (_END_MARKS.sub(" ", rest[mark.end() : end]) for mark, end in zip(marks, ends, strict=True))
    turns = [
        Turn(said, speaker != "input" and not _TOOL_TEXT.match(said), speaker)
        for said, speaker in zip(texts, speakers, strict=True)
    ]
    return turns if len(turns) > 1 and ASSISTANTS.intersection(speakers) else None


def as_objects(cell: dict[str, Any]) -> list[dict[str, Any]]:
    """The datasets library turns a list of objects into an object of lists."""
    lists = {key: value for key, value in cell.items() if isinstance(value, list)}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=False)]


def with_system_as_assistant(turns: list[Turn]) -> list[Turn]:
    """In MultiWOZ and other task-oriented dialogues, the system is the speaker who answers the user."""
    is_alternating = all(turn.speaker == ("system" if index % 2 else "user") for index, turn in enumerate(turns))
    if not is_alternating:
        return turns
    return [turn._replace(speaker="assistant") if turn.speaker == "system" else turn for turn in turns]


def turns_in(cell: object) -> list[Turn] | None:
    """The turns of a cell that holds a conversation."""
    if isinstance(cell, dict):
        cell = as_objects(cell) or None
    if isinstance(cell, list):
        return [turn_of(message) for message in _messages(cell)]
    if not isinstance(cell, str):
        return None
    if turns := marked_turns(cell):
        return turns
    before, *pieces = _NAMED_LINE.split(cell)
    turns = [Turn(text, True, name.casefold()) for name, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return turns if len(turns) > 1 and not before.strip() else None


def may_respond(speaker: str, options: ReadOptions) -> bool:
    speaker = speaker.strip().casefold()
    return speaker == options.reply_role.strip().casefold() if options.reply_role else speaker not in CONTEXT_ROLES


def with_response_flags(turns: Sequence[Turn], options: ReadOptions) -> list[tuple[str, bool]]:
    """Each text, and whether it may be a response. The question that opens a chat answers no system prompt."""
    flagged, follows_prompt, is_opening = [], False, True
    for text, is_spoken, speaker in turns:
        responds = is_spoken and may_respond(speaker, options)
        if is_opening and text.strip():
            if speaker in CONTEXT_ROLES and not responds:
                follows_prompt = True
            else:
                is_opening = False
                responds = responds and (not follows_prompt or speaker in ASSISTANTS)
        flagged.append((text, responds))
    return flagged
