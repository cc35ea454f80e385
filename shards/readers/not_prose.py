"""Files that `shard` would take for prose or rows, although they are something else."""

import re

from polyenc_core.errors import UserError
from shards.text.inputs import InputFile
from shards.text.missing import likely_columns
from shards.text.tables import plain_readings

_FOR_FINETUNE = "`polyenc finetune` reads it, and `shard` does not"
_AS_TURNS = 'Save it as JSON Lines, with {"turns": [...]} for each conversation'
# A pattern, the fraction of the first lines that must match it, what the file then is, and the cure.
_MARKED_UP = (
    (r"\d+ (.*\t|(your|partner's) persona:)", 0.8, "ConvAI2 dialogue", "Add --format convai2"),
    (r"(.*\t)?text:.*\s(eval_)?labels:", 0.5, "ParlAI dialogue", "Add --format parlai"),
    (r".* \+\+\+\$\+\+\+ ", 0.8, "a table of the Cornell movie corpus", _AS_TURNS),
    (r".*(__eou__|__eot__)", 0.3, "dialogue that is not one conversation on each line", _AS_TURNS),
    (
        r"(### ?)?(Human|User|USER|Assistant|ASSISTANT|Bot|Customer|Agent):|.*(<\|im_start\|>|\[INST\]|<\|eot_id\|>)",
        0.25,
        "dialogue that is not one conversation on each line",
        _AS_TURNS,
    ),
    (r"(?i)(Q|A|Question|Answer)\d*: ", 0.8, "questions and answers", "Save it as a table with those two columns"),
    (r"\[?\d{1,4}[./-]\d\d?[./-]\d{1,4},? \d\d?:\d\d.{0,12} [^:]{1,40}: ", 0.5, "a chat log", _AS_TURNS),
    (r"\d\d:\d\d:\d\d[,.]\d+ --> ", 0.15, "subtitles", _AS_TURNS),
    (r"\s*(</?[A-Za-z][^<>]*>.*>|</?[A-Za-z][^<>]*>)\s*$", 0.5, "HTML or XML", "Save its text without the tags"),
    (r'\s*("[^"]{1,40}": ["\[{\d]|[\]}],?$)', 0.5, "JSON that cannot be read", "Fix it, or download it again"),
)
_OR_PROSE = "To train on it as it stands, add --format text."


def check_prose(source: InputFile) -> None:
    if source.options.format:
        return
    lines = [line.strip()[:5000] for line in source.head_lines if line.strip()][:200]
    for pattern, fraction, what, cure in _MARKED_UP:
        if sum(bool(re.match(pattern, line)) for line in lines) >= max(2, fraction * len(lines)):
            raise UserError(f"{source.path} is no prose, but {what}. {cure}. {_OR_PROSE}")
    tabs = {line.count("\t") for line in lines}
    if len(lines) > 1 and len(tabs) == 1 and (count := tabs.pop()):
        table = next((table for table in plain_readings(source) if len(table.header) == count + 1), None)
        pairs = likely_columns(table, ("context", "response")) if table else "--columns context=1,response=2"
        raise UserError(
            f"{source.path} is no prose, but a table of {count + 1} columns that seems to have no header of known "
            f"names. Say what they hold, as in {pairs} or --columns text=2. {_OR_PROSE}"
        )


def check_rows(source: InputFile) -> None:
    if source.has_keys("messages-so-far") or source.has_keys("query-id", "corpus-id"):
        raise UserError(f"{source.path} is a task file with candidates. {_FOR_FINETUNE}.")
