"""ParlAI's dialog format: tab-separated `key:value` fields."""

import re
from collections.abc import Iterator

from finetune.tasks.convai2 import SILENCE
from finetune.tasks.examples import Example, TaskOptions, TaskReader, wrong_ones
from polyenc_core.console import warn
from shards.text.inputs import InputFile
from shards.text.tally import Tally


def _recognises(source: InputFile) -> bool:
    return bool(re.search(r"(^|\t)text:", source.first_line)) and any(
        re.search(r"(^|\s)(eval_)?labels:", line) for line in source.head_lines[:50]
    )


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def _items(field: str) -> list[str]:
    return [_unescaped(item) for item in field.split("|")] if field else []


def _read(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[Example]:
    history: list[str] = []
    episode = labelled = 0
    for line, content in source.lines(tally):
        parts = [part.partition(":") for part in content.rstrip("\n").split("\t") if part.strip()]
        if not all(colon for _, colon, _ in parts):
            tally.bad(source.path, line, "a field is not key:value; a tab inside a text is written \\t")
            continue
        if len(parts) == 1 and re.search(r" (eval_)?labels:", content):
            tally.bad(source.path, line, "its fields are separated by spaces, and ParlAI's format needs tabs")
            continue
        fields = {key.strip(): value for key, _, value in parts}
        history += [
            turn for turn in _unescaped(fields.get("text", "")).split("\n") if turn.strip() not in ("", SILENCE)
        ]
        if (written := fields.get("labels", fields.get("eval_labels"))) is not None:
            labels = _items(written) or [""]
            with tally.record_at(source.path, line):
                negatives = wrong_ones(_items(fields.get("label_candidates", "")), labels, options.clean)
                if history or SILENCE not in content:
                    yield Example(list(history), labels, negatives, line, str(episode))
                else:
                    tally.drop("an opening with no context")
            history.append(labels[0])
            labelled += 1
        if fields.get("episode_done", "").strip().lower() in ("true", "1"):
            history, episode = [], episode + 1
    if labelled > 1 and not episode:
        warn(
            f"No line of {source.path} has episode_done:True, so the whole file is one dialogue, and each context "
            "holds the lines before it. Add that field to the last line of each dialogue."
        )


READER = TaskReader(_recognises, _read)
