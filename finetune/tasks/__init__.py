"""Task readers. A new format is one module and one row of `TASK_READERS`."""

import dataclasses
from collections.abc import Iterator
from functools import lru_cache

from finetune.tasks import convai2, corpora, dstc7, labelled, pairs, parlai
from finetune.tasks.examples import Example, TaskOptions, TaskReader, TaskTally, cleaned
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError
from shards.text.inputs import InputFile, expand_inputs
from shards.text.tally import Tally

# The first that recognises a file reads it, so the particular come before the general.
TASK_READERS: dict[str, TaskReader] = {
    "dstc7": dstc7.READER,
    "convai2": convai2.READER,
    "parlai": parlai.READER,
    "labelled-tsv": labelled.TSV_READER,
    "wikipedia": corpora.WIKIPEDIA_READER,
    "ubuntu": labelled.UBUNTU_READER,
    "pairs": pairs.READER,
    "conversations": corpora.CONVERSATIONS_READER,
    "starspace": corpora.STARSPACE_READER,
}


def detect_task_format(source: InputFile) -> str | None:
    named = source.named_format(TASK_READERS, "task")
    if named is None and "response" in source.options.named_columns and not labelled.UBUNTU_READER.recognises(source):
        return "pairs"
    return named or next((name for name, reader in TASK_READERS.items() if reader.recognises(source)), None)


def has_random_negatives(name: str, options: TaskOptions) -> bool:
    formats = (detect_task_format(InputFile(path, options)) for path in expand_inputs([name]))
    return all(TASK_READERS[found or "pairs"].has_random_negatives for found in formats)


def examples_in(source: InputFile, options: TaskOptions, tally: Tally) -> Iterator[Example]:
    # Of a file that no reader recognises, the reader of pairs says which columns it lacks.
    reader = TASK_READERS[detect_task_format(source) or "pairs"]
    clean = lru_cache(maxsize=1024)(options.clean)  # A dialogue's turns come again in each of its examples.
    for example in reader.read(source, options, tally):
        with tally.record_at(source.path, example.line):
            yield cleaned(example, clean)
            tally.kept += 1


def report_skipped(name: str, tally: Tally) -> None:
    if tally.skipped:
        log(f"{name}: skipped " + "; ".join(f"{count:,} ({reason})" for reason, count in tally.skipped.most_common()))
    if tally.bad_lines:
        warn("The first bad rows:\n  " + "\n  ".join(tally.bad_lines))


def read_examples(name: str, options: TaskOptions) -> Iterator[Example]:
    """The examples of a file, folder or glob."""
    tally = TaskTally(strict=not options.skip_bad_rows)
    for number, path in enumerate(expand_inputs([name])):
        for example in examples_in(InputFile(path, options), options, tally):
            # Numbered dialogues start again in each file.
            is_numbered = number and example.dialogue.isdecimal()
            yield dataclasses.replace(example, dialogue=f"{number}/{example.dialogue}") if is_numbered else example
    report_skipped(name, tally)
    if not tally.kept:
        raise UserError(f"{name} holds no examples. Check the file, --format and --reply-role.")
