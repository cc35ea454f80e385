"""Training on FAQ data: the questions of one answer, and the answer itself, are each other's positives.

The loss is that of neighbourhood components analysis (Goldberger et al. 2004), over all texts of the global batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.data.example_set import ExampleSet
from finetune.data.faq import NO_ANSWER
from finetune.data.splitting import TaskData, TrainingFile
from finetune.keys import FEW_EXAMPLES, CommonKeys, Facts
from finetune.model.heads import bi
from finetune.model.heads.head import Head
from finetune.model.texts import Tokens
from finetune.objectives.objective import Batch, Objective, Step, TrainingSet
from finetune.objectives.sampling import in_epochs, local_part
from finetune.ragged import Ragged
from polyenc_core.arrays import Ints
from polyenc_core.draws import Keys, below, derive, key_of, uniform
from polyenc_core.errors import UserError
from polyenc_core.settings import setting

if TYPE_CHECKING:
    from torch import Tensor

    from pretrain.engine.gradient_cache import Encoded, Sums

# The held-out rows join for the last third of the run, and then come three times as often as the others.
_CATCHING_UP = 3
# The purposes of draws, each with its own stream.
_ORDER, _HELD_OUT_ORDER, _PARTNER, _ANSWER, _TOKEN_DROPOUT = range(10, 15)


class FaqKeys(CommonKeys):
    heading = "FAQ data"

    faq: bool = setting(
        False,
        "Train the questions against each other, and match stored questions when ranking.",
        auto="true if most rows hold one question, unless a head is named",
    )
    token_dropout: float = setting(
        0.0, "The chance that training leaves out a token of a question.", auto="0.2", ge=0, lt=1
    )
    all_rows_from: int | None = setting(None, "After this step, the held-out rows are trained on too.", ge=1)


class Labels(NamedTuple):
    # Where this rank's questions stand among all.
    first: int
    # [texts, texts] for all ranks' questions and then all partners. What is neither is a negative.
    positives: NDArray[np.bool_]
    excluded: NDArray[np.bool_]


def _suits(asked: Any, head: Head, facts: Facts) -> bool:
    if "faq" in asked.model_fields_set:
        return bool(asked.faq)
    keys, start, shape = asked.model_dump(exclude_unset=True), facts.start, facts.shape
    # Setting any of these turns off FAQ detection.
    if "arch" in keys or asked.augment or not keys.get("shared_tower", True):
        return False
    continues_another_model = head.reads_pairs or (start.design and not start.answers.matches_questions)
    return shape.is_faq and (shape.shares_answers or shape.examples < FEW_EXAMPLES) and not continues_another_model


def _check(config: FaqKeys, facts: Facts) -> None:
    if not facts.shape.is_faq:
        cause = "supplies wrong answers" if facts.shape.has_one_turn else "has contexts of several turns"
        raise UserError(f"faq=true needs one question in each row, and {config.train} {cause}. Set faq=false.")
    if config.global_batch_size < 2:
        raise UserError("A batch of one question has no negatives to learn from. Raise --global-batch-size.")


def all_rows_from(config: CommonKeys, facts: Facts) -> int | None:
    steps = config.length_in_steps(facts)
    return None if config.has_validation_set else max(1, math.floor(steps * (1 - 1 / _CATCHING_UP)))


def _split(file: TrainingFile, config: FaqKeys) -> TaskData:
    """Out-of-scope questions are trained on as negatives, and the held-out rows come last."""
    file = replace(file, examples=file.examples.as_questions())
    whole, usable = file.examples, np.ones(len(file.examples), bool)
    is_held = file.held_out(usable, config)
    if file.shape.shares_answers:
        # An answer's only question stays. Once served, no answer has to do without a stored question.
        responses, rows = whole.responses.values, whole.responses.row_of_value
        is_only = ~np.isin(responses, responses[~is_held[rows]])
        fewer = is_held & ~np.isin(whole.dialogues, whole.dialogues[rows[is_only]])
        is_held = fewer if fewer[rows].any() else is_held
    data = TaskData.of(file, usable, is_held, config, with_questions=True)
    return replace(data, train=whole.subset(is_held.argsort(kind="stable")), held_out=int(is_held.sum()))


class _Groups(NamedTuple):
    """The texts that belong to each answer: its questions, and last the answer itself."""

    answers: Ints
    texts: Ragged

    @classmethod
    def of(cls, examples: ExampleSet) -> _Groups:
        questions, responses = examples.contexts.values, examples.responses
        unanswered = questions[responses.lengths == 0]
        answers = np.concatenate([responses.values, np.full(len(unanswered), NO_ANSWER)])
        pairs = np.unique([answers, np.concatenate([questions[responses.row_of_value], unanswered])], axis=1)
        names, counts = np.unique(pairs[0], return_counts=True)
        has_text = names != NO_ANSWER
        texts = np.insert(pairs[1], counts.cumsum()[has_text], names[has_text])
        return cls(names, Ragged.of(texts, counts + has_text))

    def partners(self, questions: Ints, answers: Ints, keys: Keys) -> Ints:
        """For each question, any other text of its group."""
        groups = self.answers.searchsorted(answers)
        starts, last = self.texts.bounds[groups], self.texts.lengths[groups] - 1
        drawn = self.texts.values[starts + below(keys, np.maximum(1, last))]
        return np.asarray(np.where(drawn == questions, self.texts.values[starts + last], drawn))


@lru_cache(maxsize=2)
def _groups(data: TrainingSet, rows: int) -> _Groups:
    return _Groups.of(data.examples.subset(np.arange(rows)))


def _held_out_before(data: TrainingSet, config: FaqKeys, step: int) -> int:
    """How many held-out rows the earlier steps took."""
    if config.all_rows_from is None:
        return 0
    share = Fraction(min(_CATCHING_UP * data.held_out, len(data.examples)), len(data.examples))
    return math.ceil(max(0, step - config.all_rows_from) * config.global_batch_size * share)


def draw_questions(data: TrainingSet, config: FaqKeys, step: int) -> tuple[Ints, Ints, Ints]:
    """The global batch's questions; a partner for each, which is another question or the answer; and their answers."""
    seed, size, others = config.seed, config.global_batch_size, len(data.examples) - data.held_out
    start, (before, after) = data.offset + step * size, (_held_out_before(data, config, at) for at in (step, step + 1))
    late = others + in_epochs(seed, _HELD_OUT_ORDER, before, after, data.held_out)
    rows = np.concatenate([in_epochs(seed, _ORDER, start - before, start + size - after, others), late])
    questions, right = data.examples.contexts.take(rows).values, data.examples.responses.take(rows)
    answer_keys, partner_keys = (derive(key_of(seed, use, step), np.arange(size)) for use in (_ANSWER, _PARTNER))
    chosen = right.bounds[:-1] + below(answer_keys, np.maximum(1, right.lengths))
    answers = np.where(right.lengths > 0, np.append(right.values, NO_ANSWER)[chosen], NO_ANSWER)
    groups = _groups(data, len(data.examples) if after else others)
    return questions, groups.partners(questions, answers, partner_keys), answers


def _token_dropout(tokens: Ragged, is_question: NDArray[np.bool_], config: FaqKeys, step: int) -> Ragged:
    """A question keeps one token at least, and an answer all."""
    keys = derive(key_of(config.seed, _TOKEN_DROPOUT, step), np.arange(len(tokens.values)))
    kept = (uniform(keys) >= config.token_dropout) | ~is_question[tokens.row_of_value]
    return tokens.where(kept | (tokens.where(kept).lengths == 0)[tokens.row_of_value])


def _batch(data: TrainingSet, config: FaqKeys, step: int, rank: int, ranks: int) -> Batch:
    text_format, (questions, partners, answers) = data.text_format, draw_questions(data, config, step)
    # Copies are detected by their tokens.
    keys = text_format.candidate_keys(data.tokens, texts := np.concatenate([questions, partners]))
    labels = np.tile(text_format.candidate_keys(data.tokens, answers.clip(min=0)), 2)
    in_scope, is_copy = np.tile(answers != NO_ANSWER, 2), keys[:, None] == keys
    positives = (labels[:, None] == labels) & in_scope[:, None] & in_scope & ~is_copy
    # A question that the batch gives two answers is no negative for the texts of either.
    is_given = np.isin(derive(keys[:, None], labels[None]), derive(keys, labels)[in_scope]) & in_scope
    excluded = (is_copy | is_given | is_given.T) & ~positives
    whole = Ragged.joined([data.tokens.as_turns.take(questions), data.tokens.as_candidates.take(partners)])
    kept = _token_dropout(whole, texts != np.tile(answers, 2), config, step)
    tokens, local = Tokens(kept, kept), local_part(len(questions), rank, ranks)
    contexts = text_format.contexts(tokens, Ragged.of(local, np.ones_like(local)))
    sides = [contexts, text_format.candidates(tokens, len(questions) + local)]
    return Batch(sides, len(local), Labels(int(local[:1].sum()), positives, excluded))


def neighbourhood_loss(step: Step, batch: Batch, encoded: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
    """L_i = -log of the sum over positives p of softmax_p(y_i . y). The loss is its mean over the texts that have one.

    As in ranking, one near text of the right answer is enough, so an answer's unlike questions are not forced together.
    Every rank works out the whole loss, which is small beside the towers, and keeps the gradient of its texts.
    """
    import torch

    from pretrain.engine.gradient_cache import Sums, joined_over_ranks
    from pretrain.model.packing import to_device

    ((contexts,), (candidates,)), first, size = encoded, batch.labels.first, step.config.global_batch_size
    pairs = joined_over_ranks(torch.stack([contexts[:, 0], candidates], 1), first, size, step.ranks).requires_grad_()
    vectors, local = pairs.transpose(0, 1).flatten(0, 1), slice(first, first + batch.examples)
    positives, excluded = (to_device(mask, step.ranks.device) for mask in batch.labels[1:])
    lowest = torch.finfo(vectors.dtype).min
    scores = (vectors @ vectors.T).masked_fill(excluded, lowest)
    losses = (scores.logsumexp(1) - scores.masked_fill(~positives, lowest).logsumexp(1)).where(positives.any(1), 0)
    anchors = max(1, int(batch.labels.positives.any(1).sum()))
    (gradient,) = torch.autograd.grad(losses.sum() / anchors, pairs)
    hits = positives.gather(1, scores.argmax(1, keepdim=True)).float()
    # As sums over examples, like those of the other losses.
    sums = (values.detach().view(2, size)[:, local].sum() * size / anchors for values in (losses, hits))
    return (gradient[local, :1], gradient[local, 1]), Sums(*sums)


OBJECTIVE = Objective(
    _batch,
    neighbourhood_loss,
    trains=lambda head: head is bi.HEAD,
    keys=FaqKeys,
    defaults={
        "normalize": True,
        "schedule": "wsd",
        "token_dropout": 0.2,
        "valid_examples": 1000,
        "all_answers": lambda config, _: not (config.candidates or config.candidate_count),
        "epochs": lambda config, facts: config.epochs_for(80 if facts.shape.shares_answers else 60, facts),
    },
    requires={"faq": True, "shared_tower": True},
    suits=_suits,
    check=_check,
    split=_split,
    matches_questions=True,
)
