"""FAQ batches and their gradient on any layout, against the loss written plainly."""

import copy
import itertools

import numpy as np
import pytest
import torch

from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.objectives.faq import draw_questions
from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from tests.finetune.test_gradients import (
    CACHED,
    WHOLE,
    batches_of,
    distance,
    engine_gradient,
    set_up,
    tokens_of,
    training_set,
)
from tests.gpu.launches import on_gpus
from tests.processes import on_ranks

# An answer with three questions, one with two, and one with one; a question with two answers; two out of scope.
ROWS = [
    ("3 4", "30"), ("5 6 7", "30"), ("8", "30"), ("9 10", "31 32"), ("11 3", "31 32"), ("12 13 14", "33"),
    ("8", "34"), ("15 16", None), ("17", None),
]  # fmt: skip
KEYS = {"arch": "bi", "shared_tower": True, "faq": True}


def data_of(rows, held_out=0):
    return training_set(ExampleSet.of(Example([text], [answer] if answer else []) for text, answer in rows), held_out)


def plain_gradient(original, data, config):
    examples, (questions, partners, answers) = data.examples, draw_questions(data, config, 0)
    texts, labels = examples.strings([*questions, *partners]), [*answers.tolist()] * 2
    given = {(text, label) for text, label in zip(texts, labels, strict=True) if label >= 0}
    tower = copy.deepcopy(original)
    vectors = [0.7 * tower(torch.tensor([[1, *tokens_of(text), 1]])).last_hidden_state[0].mean(0) for text in texts]
    losses = []
    for one, (text, label) in enumerate(zip(texts, labels, strict=True)):
        others = [other for other in range(len(texts)) if texts[other] != text]
        positives = [other for other in others if labels[other] == label >= 0]
        negatives = [other for other in others if not {(texts[other], label), (text, labels[other])} & given]
        if positives:
            scores = torch.stack([vectors[one] @ vectors[other] for other in positives + negatives])
            losses.append(-scores.log_softmax(0)[: len(positives)].logsumexp(0))
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), {f"towers.context.{name}": value.grad for name, value in tower.named_parameters()}


def errors_against_plain(cases, precision="fp32"):
    errors = []
    with Ranks.join(find_placement(), 5) as ranks:
        for stage, micro_batch_tokens in cases:
            config, model, original, _ = set_up({**KEYS, "zero_stage": stage, "precision": precision}, len(ROWS))
            batches = batches_of(data := data_of(ROWS), config)
            loss, expected = plain_gradient(original, data, config)
            found_loss, found, _ = engine_gradient(config, model, batches, ranks, micro_batch_tokens)
            errors.append(max(distance(found, expected)[0], abs(found_loss / loss - 1)))
    return errors


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_gradient_equals_the_plain_one(ranks):
    cases = list(itertools.product(range(4), (WHOLE, CACHED))) if ranks == 3 else [(1, WHOLE), (3, CACHED)]
    assert max(max(errors) for errors in on_ranks(ranks, errors_against_plain, cases)) < 1e-4


@pytest.mark.gpu
@pytest.mark.slow
def test_so_it_does_on_a_gpu():
    assert max(on_gpus(1, errors_against_plain, [(2, CACHED)], "bf16")) < 0.1


def test_held_out_rows_join_late_and_then_every_row_has_come_equally_often():
    rows = [(f"{3 + number}", f"{100 + number % 5}") for number in range(40)]
    config = set_up({**KEYS, "all_rows_from": 10}, 8)[0]
    examples = (data := data_of(rows, held_out=4)).examples
    early = {
        text for step in range(10) for side in draw_questions(data, config, step)[:2] for text in examples.strings(side)
    }
    assert early.isdisjoint(question for question, _ in rows[-4:]) and early & {answer for _, answer in rows}
    asked = np.concatenate([draw_questions(data, config, step)[0] for step in range(15)])
    assert np.unique(asked, return_counts=True)[1].tolist() == [3] * 40
    for questions, partners, answers in (
        map(examples.strings, draw_questions(data, config, step)) for step in range(15)
    ):
        for question, partner, answer in zip(questions, partners, answers, strict=True):
            assert partner != question and answer == dict(rows)[question] == dict(rows).get(partner, partner)


def test_token_dropout_thins_only_questions_and_is_the_same_on_any_layout():
    rows = [(" ".join(map(str, range(3 + number, 3 + number + 1 + number % 6))), "40 41 42") for number in range(24)]
    data, config = data_of(rows), set_up({**KEYS, "token_dropout": 0.5}, 24)[0]
    examples, batches = data.examples, batches_of(data, config)

    def texts(step, ranks):
        parts = [batches(step, rank, ranks) for rank in range(ranks)]
        sides = [part.sides[0] for part in parts] + [part.sides[1] for part in parts]
        return [side.tokens[row][1:-1].tolist() for side in sides for row in range(len(side))]

    kept = whole = 0
    for step in range(20):
        assert texts(step, 1) == texts(step, 5)
        for found, text in zip(
            texts(step, 1), examples.strings(np.concatenate(draw_questions(data, config, step)[:2])), strict=True
        ):
            assert found and found == [token for token in tokens_of(text) if token in found]
            assert text != "40 41 42" or len(found) == 3
            kept, whole = kept + len(found), whole + len(tokens_of(text))
    assert 0.55 < kept / whole < 0.65  # A little over half, since a text that would lose all stays whole.
