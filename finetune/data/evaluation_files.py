"""The task that `evaluate --data` measures."""

from dataclasses import replace

import numpy as np

from finetune.data.candidates import read_pool
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.data.shape import TaskShape
from finetune.data.sheets import read_pool_with_questions
from polyenc_core.console import log
from shards.text.splits import TEST


def _without_asked_questions(examples: ExampleSet, name: str, options: TaskOptions) -> ExampleSet:
    """A stored question would find itself. Real traffic repeats a few, so up to 1% stay."""
    alone = examples.contexts.values[examples.contexts.bounds[:-1][examples.contexts.lengths == 1]]
    stored = examples.stored_questions
    if (count := int(np.isin(alone, stored[:, 0]).sum())) <= len(examples) / 100:
        return examples
    log(
        f"{count:,} of the {len(examples):,} questions of {name} are in {options.candidates} too. They are taken out "
        "of its stored questions, so that they do not find themselves."
    )
    return replace(examples, stored_questions=stored[~np.isin(stored[:, 0], alone)])


def read_evaluation_set(name: str, options: TaskOptions, with_questions: bool = False) -> EvaluationSet:
    """`with_questions` keeps those of --candidates, if that is a sheet."""
    pool, questions = read_pool_with_questions(options) if with_questions else (read_pool(options), [])
    examples = ExampleSet.of(read_examples(name, options, TEST), pool, questions)
    examples = _without_asked_questions(examples, name, options)
    # Twenty of a few answers would be an easier task than the real one.
    if not options.candidates and not options.candidate_count and TaskShape.of(examples).has_few_shared_answers:
        examples = replace(examples, pool=np.unique(examples.responses.values).astype(np.int64))
    return EvaluationSet(examples, options.candidate_count)
