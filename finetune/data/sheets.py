"""FAQ data, read as candidates that keep their questions."""

from functools import partial

from finetune.data.candidates import pool_options, read_candidates
from finetune.data.examples import TaskOptions
from finetune.data.faq import Candidate, out_of_scope_questions

read_sheet = partial(read_candidates, with_questions=True)


def read_pool_with_questions(options: TaskOptions) -> tuple[list[str], list[tuple[str, str | None]]]:
    """The texts of --candidates; and if it is a sheet, each stored question with its answer."""
    if not options.candidates:
        return [], []
    with pool_options(options) as row_options:
        texts = read_sheet(options.candidates, row_options).values()
    answers = (text for text in texts if isinstance(text, Candidate))
    questions: list[tuple[str, str | None]] = [
        (options.clean(question.text), options.clean(answer)) for answer in answers for question in answer.questions
    ]
    questions += [(options.clean(question), None) for question in out_of_scope_questions(texts)]
    return list(map(options.clean, texts)), questions
