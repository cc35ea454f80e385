"""A sheet of questions and answers, read as candidates that keep their questions."""

from collections.abc import Iterator

import orjson

from finetune.ranking.sheet import NO_ANSWER, Sheet, StoredQuestion
from finetune.ranking.texts import Id
from finetune.tasks import detect_task_format, report_reading
from finetune.tasks.candidates import DUPLICATE, OUT_OF_SCOPE, as_shown, candidates_and_tally, pool_options
from finetune.tasks.examples import RowOptions, TaskOptions, TaskTally, cleaned
from finetune.tasks.pairs import examples_with_rows
from polyenc_core.console import log
from shards.text.inputs import InputFile, expand_inputs
from shards.text.options import valid_unicode
from shards.text.splits import DOCUMENTS
from shards.text.tables import cell_text
from shards.text.tally import BadRecord, Tally

_RETURNED = "returned"
# Such rows add no candidate, but their questions are kept.
_OF_QUESTIONS = (DUPLICATE, OUT_OF_SCOPE)


class _NoSheet(Exception):
    """A context has several turns, or the rows have none."""


def _field(cell: object, options: TaskOptions) -> str:
    text = orjson.dumps(cell, default=str).decode() if isinstance(cell, list | dict) else cell_text(cell, "a cell")
    return options.clean(text) if options.redact else valid_unicode(text)


def _questions(name: str, options: TaskOptions, numbers: dict[str, int], tally: Tally) -> Iterator[StoredQuestion]:
    for path in expand_inputs([name], DOCUMENTS):
        source = InputFile(path, options)
        if "text" in options.named_columns or options.format == "lines" or detect_task_format(source) != "pairs":
            raise _NoSheet
        for raw, row, columns in examples_with_rows(source, options, tally):
            try:
                example = cleaned(raw, options.clean)
                fields = {name: _field(row.get(name), options) for name in columns.unused}
            except BadRecord:  # An answer needs no question, and a bad answer has been reported with the candidates.
                continue
            if len(example.context) > 1:
                raise _NoSheet
            text = example.context[0] if options.redact else as_shown("\n".join(raw.context))
            answers = [numbers[answer] for answer in example.responses if answer in numbers]
            for answer in [NO_ANSWER] if example.is_out_of_scope else answers:
                yield StoredQuestion(text, answer, fields)
    for account in tally.accounts.values():
        if account.unused:
            account.used[_RETURNED] = account.unused


def read_sheet(name: str, given: RowOptions, min_count: int = 1) -> dict[Id, str]:
    """As `read_candidates`; but where each row holds one question, the result is a `Sheet`."""
    options, own = TaskOptions.build(given.model_dump()), TaskTally()
    answers, tally = candidates_and_tally(name, options, min_count)
    numbers = {options.clean(text): number for number, text in enumerate(answers.values())}
    try:
        distinct: dict[tuple[str, int], StoredQuestion] = {}
        for question in _questions(name, options, numbers, own):
            distinct.setdefault((options.clean(question.text), question.answer), question)
    except _NoSheet:
        distinct = {}
    if not distinct:
        report_reading(name, tally)
        return answers
    own.bad_lines = tally.bad_lines
    own.skipped.update({reason: count for reason, count in tally.skipped.items() if reason not in _OF_QUESTIONS})
    report_reading(name, own)
    unanswered = sum(answer == NO_ANSWER for _, answer in distinct)
    out_of_scope = f", {unanswered:,} of them out of scope" if unanswered else ""
    log(f"{name}: {len(answers):,} answers, found by their own text and by {len(distinct):,} questions{out_of_scope}.")
    return Sheet(answers, distinct.values())


def read_pool_with_questions(options: TaskOptions) -> tuple[list[str], list[tuple[str, str | None]]]:
    """The texts of --candidates; and if it is a sheet, each stored question with its answer."""
    if not options.candidates:
        return [], []
    with pool_options(options) as own:
        sheet = read_sheet(options.candidates, own)
    texts = list(map(options.clean, sheet.values()))
    questions = sheet.questions if isinstance(sheet, Sheet) else []
    return texts, [
        (options.clean(own.text), None if own.answer == NO_ANSWER else texts[own.answer]) for own in questions
    ]
