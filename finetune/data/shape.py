"""What kind of task a file holds: a sheet of questions or dialogues, with few answers or many."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from finetune.data.example_set import ExampleSet
from finetune.data.examples import are_questions

# So many can all be scored for every held-out example.
FEW_ANSWERS = 1000


@dataclass(frozen=True)
class TaskShape:
    examples: int = 0
    # Distinct right answers.
    answers: int = 0
    has_one_turn: bool = False
    has_negatives: bool = False
    # Whether most examples have an answer that another has too.
    shares_answers: bool = False

    @classmethod
    def of(cls, examples: ExampleSet) -> Self:
        counts = np.unique(examples.responses.values, return_counts=True)[1]
        has_one_turn = are_questions(len(examples), int((examples.contexts.lengths > 1).sum()))
        has_negatives = len(examples.negatives.values)
        shares_answers = 2 * counts[counts > 1].sum() > counts.sum()
        return cls(len(examples), len(counts), has_one_turn, bool(has_negatives), bool(shares_answers))

    @property
    def is_sheet(self) -> bool:
        return self.has_one_turn and not self.has_negatives

    @property
    def has_few_shared_answers(self) -> bool:
        return self.shares_answers and not self.has_negatives and self.answers <= FEW_ANSWERS
