"""What is particular to `objectives=contrastive`. Its gradient on every layout is in test_gradients.py."""

import numpy as np
import pytest
import torch
from transformers import BertForPreTraining

from polyenc.cli import main
from pretrain.in_batch import split_pairs
from pretrain.pretraining_model import PretrainingModel
from shards.shard_set import ShardSet
from shards.stream.batches import NOT_MASKED, PairBatch, PairStream
from shards.tokenizer import SpecialTokens
from tests.corpora import write_lines
from tests.pretrain import plain
from tests.pretrain.runs import KEYS, assert_identical, assert_state_close, logged, run_all, settings, state_of
from tests.processes import on_ranks, polyenc

CLS, SEP, MASK = 1, 2, 3
CONTRASTIVE = {"objectives": "contrastive"}


@pytest.mark.parametrize(
    "special",
    [
        SpecialTokens([CLS], [SEP], [SEP], [SEP], 1, 1, SEP),
        SpecialTokens([CLS], [SEP, SEP], [SEP], [SEP], 2, 0, 9),
        SpecialTokens([CLS], [SEP], [SEP], [SEP], 1, 0, SEP),
    ],
    ids=["bert", "roberta", "modernbert"],
)
def test_a_pair_becomes_two_texts_as_its_tokenizer_wraps_them(special):
    pairs = [([10, special.separator, MASK], [12]), ([13], [MASK, 15])]
    tokens = np.concatenate([[CLS, *first, *special.middle, *second, SEP] for first, second in pairs])
    targets = np.full(len(tokens), NOT_MASKED)
    targets[tokens == MASK] = [11, 14]
    lengths = np.array([len(first) + len(second) + special.pair_specials for first, second in pairs])
    label_starts = np.array([1 + len(first) + special.middle_in_first_segment for first, _ in pairs])
    batch = PairBatch(
        tokens,
        np.ones_like(tokens),
        targets,
        lengths,
        np.zeros(2, bool),
        label_starts,
        np.zeros(2, int),
        np.zeros((2, 2)),
    )
    texts = split_pairs(batch, special)
    found = [text.tolist() for text in np.split(texts.tokens, texts.lengths.cumsum()[:-1])]
    assert found == [[CLS, *pair[side], SEP] for side in (0, 1) for pair in pairs]
    assert texts.targets[texts.tokens == MASK].tolist() == [11, 14] and (texts.targets != NOT_MASKED).sum() == 2
    assert not texts.segments.any()


def test_the_length_of_an_input_does_not_give_away_its_label(small_shards):
    shards = ShardSet(str(small_shards))
    together, apart = (
        PairStream([shards], 5000, 0, cut_apart=cut).batch(0, masks=False, false_labels=False) for cut in (False, True)
    )
    full = together.lengths == shards.max_tokens
    assert len(set(together.label_starts[full])) > 3
    # Three quarters of the 44 tokens that a pair has for text, and the two that wrap an input.
    assert set(apart.label_starts[full & (together.label_starts >= 35)]) == {35} == {apart.label_starts.max()}
    np.testing.assert_array_equal(*(batch.lengths - batch.label_starts for batch in (together, apart)))


def test_copies_on_other_ranks_are_no_negatives(tmp_path, toy_bert, small_shards):
    questions, answers = ["you like cats", "we see dogs", "old boats"], ["i like cats", "good", "here today", "rain"]
    rows = [{"turns": [question, answer]} for question in questions for answer in answers[questions.index(question) :]]
    shards, run = tmp_path / "shards", tmp_path / "run"
    polyenc(
        "shard",
        write_lines(tmp_path / "few.jsonl", rows),
        "--tokenizer",
        small_shards,
        "--max-tokens",
        48,
        "--out",
        shards,
    )
    keys = {**CONTRASTIVE, "beta1": 0.0, "global_batch_tokens": 150}
    run_all(2, [["pretrain", "--data", shards, "--init", toy_bert, "--out", run, *settings(steps=1, **keys)]])
    (expected,) = plain.train(toy_bert, shards, 1, KEYS | keys)
    assert logged(run) == pytest.approx([expected.loss], rel=1e-5)
    assert_state_close(state_of(run, 1), expected.state, 1e-4)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, command):
    folder, keys = tmp_path_factory.mktemp("contrastive"), {**CONTRASTIVE, "dropout": 0.1, "zero_stage": 3}
    legs = [("unbroken", 3), ("broken", 1), ("broken", 3)]
    run_all(2, [command(folder / name, steps, **keys) for name, steps in legs])
    return folder


def test_it_resumes_bit_for_bit_with_dropout(resumed):
    assert_identical(resumed / "broken", resumed / "unbroken", 3)


def test_validation_ranks_among_the_held_out_pairs_of_all_ranks(resumed, toy_bert, small_shards):
    shards, model = ShardSet(str(small_shards)), BertForPreTraining.from_pretrained(toy_bert).eval()
    stream, sep = (
        PairStream([shards], KEYS["valid_tokens"], 0, split="valid", cut_apart=True),
        shards.tokenizer.special_tokens.prefix[0],
    )
    masked, whole = (
        plain.contrastive_losses(model, stream.first_step_without_repeats(0, 1, masks=masks, false_labels=False), sep)
        for masks in (True, False)
    )
    for key, value in {"mlm_loss": masked[0], "contrastive_loss": whole[1], "contrastive_accuracy": whole[2]}.items():
        assert logged(resumed / "unbroken", key, "validation.jsonl")[0] == pytest.approx(value.item(), rel=1e-5), key


def _training_passes(commands):
    """For each command, each pass's tokens, its predicted tokens, and whether it built a graph."""
    passes, forward = [], PretrainingModel.forward

    def noted(model, inputs):
        if model.training:
            passes[-1].append((len(inputs.packed.tokens), len(inputs.labels["mlm"]), torch.is_grad_enabled()))
        return forward(model, inputs)

    PretrainingModel.forward = noted
    for words in commands:
        passes.append([])
        assert main(list(map(str, words))) == 0
    return passes


def test_only_a_batch_that_overflows_is_encoded_twice_and_its_logits_only_once(tmp_path, command, small_shards):
    commands = [command(tmp_path / str(size), 1, micro_batch_tokens=size, **CONTRASTIVE) for size in (1000, 200)]
    ((whole, (cached, last, replayed)),) = on_ranks(1, _training_passes, commands)
    stream = PairStream([ShardSet(str(small_shards))], KEYS["global_batch_tokens"], 0, cut_apart=True)
    batch = stream.batch(0, false_labels=False)
    tokens, masked = len(batch.tokens), (batch.targets != NOT_MASKED).sum()
    assert whole == [(tokens, masked, True)]
    assert cached == (replayed[0], 0, False)
    assert (last[0] + replayed[0], last[1] + replayed[1]) == (tokens, masked)
