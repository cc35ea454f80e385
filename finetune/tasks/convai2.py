"""ConvAI2 and PersonaChat: numbered lines of `text TAB label TAB TAB candidates`."""

import re
from collections.abc import Iterator

from finetune.tasks.examples import Example, TaskOptions, TaskReader, wrong_ones
from shards.text.inputs import InputFile
from shards.text.tally import Tally

SILENCE = "__SILENCE__"
_NUMBERED = re.compile(r"(\d{1,9}) (.*)", re.DOTALL)


def _recognises(source: InputFile) -> bool:
    lines = [line for line in source.head_lines if line.strip()][:50]
    numbered = sum(bool(_NUMBERED.match(line)) for line in lines)
    return source.first_line.startswith("1 ") and numbered >= 0.8 * len(lines) and any("\t" in line for line in lines)


def _read(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[Example]:
    history: list[str] = []
    previous = start = 0
    for line, content in source.lines(tally):
        if not content.strip():
            continue
        if not (numbered := _NUMBERED.match(content.rstrip("\n"))):
            tally.bad(source.path, line, "it does not start with its number in the dialogue")
            continue
        if int(numbered[1]) <= previous:
            history, start = [], line
        previous = int(numbered[1])
        text, *fields = numbered[2].split("\t")
        if text.strip() != SILENCE:
            history.append(text)
        if not fields:
            continue
        label, candidates = fields[0], fields[2].split("|") if len(fields) > 2 and fields[2].strip() else []
        with tally.record_at(source.path, line):
            if history:
                yield Example(list(history), [label], wrong_ones(candidates, [label], options.clean), line, str(start))
            else:
                tally.drop("an opening with no context")
        history.append(label)


READER = TaskReader(_recognises, _read, has_random_negatives=True)
