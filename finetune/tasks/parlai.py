"""ParlAI's dialog format: tab-separated `key:value` fields."""

import re
from collections.abc import Iterator

from finetune.tasks.convai2 import SILENCE
from finetune.tasks.examples import Example, TaskOptions, TaskReader, wrong_ones
from shards.text.inputs import InputFile
from shards.text.tally import Tally


def _recognises(source: InputFile) -> bool:
    return bool(re.search(r"(^|\t)text:", source.first_line)) and any(
        re.search(r"(^|\t)(eval_)?labels:", line) for line in source.head_lines[:50]
    )


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def _items(field: str) -> list[str]:
    return [_unescaped(item) for item in field.split("|")] if field else []


def _read(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[Example]:
    history: list[str] = []
    episode = 0
    for line, content in source.lines(tally):
        parts = [part.partition(":") for part in content.rstrip("\n").split("\t") if part.strip()]
        if not all(colon for _, colon, _ in parts):
            tally.bad(source.path, line, "a field is not key:value; a tab inside a text is written \\t")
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
        if fields.get("episode_done", "").strip().lower() in ("true", "1"):
            history, episode = [], episode + 1


READER = TaskReader(_recognises, _read)
