"""Task readers. A new format is one module and one row of `TASK_READERS`."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from finetune.data.examples import Example, TaskOptions, TaskReader, TaskReadStats, cleaned
from finetune.data.readers import beir, corpora, dstc7, episodes, labelled, pairs, personachat
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError
from shards.text.files.inputs import InputFile, expand_inputs
from shards.text.files.splits import TRAIN, VALID, Split
from shards.text.read_stats import ReadStats, report_columns
from shards.text.tables.table import open_table

# The first that recognises a file reads it, so the particular come before the general.
TASK_READERS: dict[str, TaskReader] = {
    "dstc7": dstc7.READER,
    "personachat": personachat.READER,
    "beir": beir.READER,
    "convai2": episodes.CONVAI2_READER,
    "parlai": episodes.PARLAI_READER,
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
    formats = (detect_task_format(InputFile(path, options)) for path in expand_inputs([name], TRAIN))
    return all(TASK_READERS[found or "pairs"].has_random_negatives for found in formats)


def has_validation_split(name: str, options: TaskOptions) -> bool:
    """Whether this one folder, glob, workbook or JSON file holds both a training and a validation set."""

    def parts(split: Split) -> set[object]:
        source = InputFile(Path(name), options, split)
        if not source.path.is_file():
            return set(expand_inputs([name], split))
        has_parts = source.container == "workbook" or source.json_members
        table = open_table(source, lambda table: table.name and table.head) if has_parts else None
        return {part.name for part in table.parts or [table]} if table else set()

    with suppress(UserError):  # It may be gone, or not be written yet.
        return bool(valid := parts(VALID)) and valid.isdisjoint(parts(TRAIN))
    return False


def examples_in(source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    # Of a file that no reader recognises, the reader of pairs says which columns it lacks.
    reader = TASK_READERS[detect_task_format(source) or "pairs"]
    clean = lru_cache(maxsize=1024)(options.clean)  # A dialogue's turns come again in each of its examples.
    for example in reader.read(source, options, stats):
        with stats.record_at(source.path, example.line):
            yield cleaned(example, clean)
            stats.kept += 1


def report_reading(name: str, stats: ReadStats) -> None:
    report_columns(stats.mappings)
    if stats.skipped:
        log(f"{name}: skipped " + "; ".join(f"{count:,} ({reason})" for reason, count in stats.skipped.most_common()))
    if stats.bad_lines:
        warn("The first bad rows:\n  " + "\n  ".join(stats.bad_lines))


def check_answered(name: object, examples: int, unanswered: int, first: str, for_training: bool = True) -> None:
    """Sheets often give an answer once, and leave the cells below it empty."""
    if unanswered == examples or (for_training and 2 * unanswered > examples):
        raise UserError(
            f"{name}: the response is empty in {unanswered:,} of the {examples:,} rows, the first at {first}. An empty "
            "answer marks a question as out of scope. Fill in the others, or name their column with --columns "
            "response=NAME."
        )


def _id_redactor(options: TaskOptions) -> Callable[[str], str]:
    """An id that loses a part gets a number, so that two ids never become one."""
    taken: set[str] = set()

    @cache
    def redacted(name: str) -> str:
        new = name if (rest := options.redacted_id(name)) == name else f"{rest}#{len(taken)}"
        while new in taken:
            new += "#"
        taken.add(new)
        return new

    return redacted


def read_examples(name: str, options: TaskOptions, split: Split = TRAIN) -> Iterator[Example]:
    """The examples of a file, folder or glob. Of a data set with several splits, only those of `split`."""
    stats = TaskReadStats(strict=not options.skip_bad_rows)
    paths = expand_inputs([name], split, log)
    unanswered, first, redacted = 0, "", _id_redactor(options)
    for number, path in enumerate(paths):
        for example in examples_in(InputFile(path, options, split), options, stats):
            if example.is_out_of_scope:
                unanswered, first = unanswered + 1, first or f"{path}, line {example.line}"
            if options.redact and example.id:
                example = dataclasses.replace(example, id=redacted(example.id))
            # Numbered dialogues start again in each file.
            is_numbered = number and example.dialogue.isdecimal()
            yield dataclasses.replace(example, dialogue=f"{number}/{example.dialogue}") if is_numbered else example
    report_reading(name, stats)
    if not stats.kept:
        raise UserError(f"{name} holds no examples. Check the file, --format and --reply-role.")
    if unanswered:
        check_answered(name, stats.kept, unanswered, first, for_training=split == TRAIN)
        log(f"{unanswered:,} question(s) have no answer, and count as out of scope. The first is at {first}.")
