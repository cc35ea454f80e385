"""A step's global batch depends on the seed, the data and the step alone."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shards.shard_set import ShardSet
from shards.stream.batches import NOT_MASKED, PairStream
from tests.corpora import sentence, write_lines
from tests.processes import on_ranks
from tests.shards.sets import build, reference_tokenizer, seeded, sequences_of, small_blocks, stored_pairs

TOKENS = 1500
PLAIN = {"masks": False, "false_labels": False}


def stream_of(*folders, tokens=TOKENS, seed=5, **options):
    return PairStream([ShardSet(str(folder)) for folder in folders], tokens, seed, **options)


def epoch_steps(folder, tokens=TOKENS):
    return ShardSet(str(folder)).manifest["train"]["tokens"] / tokens


def whole_epoch(folder, epoch=0, **options):
    return sequences_of(stream_of(folder, tokens=round(epoch_steps(folder, 1))).batch(epoch, **options))


def laid_out(folder, split="train"):
    """Each stored pair as [S] turns [S] [S] label [S], in plain Python."""
    tokenizer = reference_tokenizer(folder)
    mark, line_break = map(tokenizer.token_to_id, ("[S]", "Ċ"))
    budget = ShardSet(str(folder)).max_tokens - 4
    sequences = Counter()
    for turns, whole_label in stored_pairs(folder, split):
        label = whole_label[: budget // 2]
        context = [token for turn in turns for token in (line_break, *turn)][1:][-(budget - len(label)) :]
        sequences[mark, *context, mark, mark, *label, mark] += 1
    return sequences


@pytest.fixture(scope="module")
def one_shard(tmp_path_factory, conversations):
    return build(conversations, tmp_path_factory.mktemp("one") / "set", max_tokens=48)


@pytest.fixture(params=["one_shard", "finished_set"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("ranks", [2, 3, 8, 32])
def test_ranks_share_out_the_same_batch(folder, ranks):
    alone, shares = stream_of(folder), [stream_of(folder) for _ in range(ranks)]
    last = int(epoch_steps(folder))
    for step in (0, last - 1, last, last + 1, 1_000_000):
        batches = [share.batch(step, rank, ranks) for rank, share in enumerate(shares)]
        assert [pair for batch in batches for pair in sequences_of(batch)] == sequences_of(alone.batch(step))


def test_a_stop_at_any_step_changes_nothing(folder):
    steps, unbroken = int(epoch_steps(folder)) + 3, stream_of(folder)
    expected = [sequences_of(unbroken.batch(step)) for step in range(steps + 1)]
    for stop, ranks in zip(range(steps), itertools.cycle([1, 2, 3])):
        resumed = [stream_of(folder) for _ in range(ranks)]
        for step in (stop, stop + 1):
            shares = [sequences_of(stream.batch(step, rank, ranks)) for rank, stream in enumerate(resumed)]
            assert list(itertools.chain(*shares)) == expected[step]


def _load_with_workers(folder, steps):
    from pretrain.engine.loader import loading

    results = []
    for workers, ranks in itertools.product((0, 1, 2), (1, 2)):
        shares = []
        for rank in range(ranks):
            stream = stream_of(folder)
            with loading(lambda step, s=stream, r=rank, n=ranks: s.batch(step, r, n), steps, workers) as batches:
                shares.append([sequences_of(batch) for batch in batches])
        results.append([list(itertools.chain(*step)) for step in zip(*shares, strict=True)])
    return results


def test_loader_workers_change_nothing(folder):
    stream, last = stream_of(folder), int(epoch_steps(folder))
    steps = range(last - 2, last + 3)
    assert on_ranks(1, _load_with_workers, folder, steps) == [
        [[sequences_of(stream.batch(step)) for step in steps]] * 6
    ]


def test_each_pair_comes_once_an_epoch_in_a_new_order(folder):
    first, second = ([pair[0] for pair in whole_epoch(folder, epoch, **PLAIN)] for epoch in (0, 1))
    assert Counter(first) == Counter(second) == laid_out(folder)
    assert first != second


@settings(seeded, max_examples=10)
@given(
    tokens=st.integers(200, 9000), seed=st.integers(0, 2**63 - 1), ranks=st.integers(1, 4), epoch=st.integers(0, 10**6)
)
def test_any_batch_size_covers_an_epoch(finished_set, tokens, seed, ranks, epoch):
    """The steps within an epoch repeat no pair, and with the two on its borders they miss none."""
    stream, steps = stream_of(finished_set, tokens=tokens, seed=seed), epoch_steps(finished_set, tokens)
    seen = [
        Counter(pair[0] for rank in range(ranks) for pair in sequences_of(stream.batch(step, rank, ranks, **PLAIN)))
        for step in range(int(epoch * steps), int((epoch + 1) * steps) + 1)
    ]
    assert sum(seen[1:-1], Counter()) <= laid_out(finished_set) <= sum(seen, Counter())


def test_batches_keep_to_the_budget_on_average_and_differ_by_seed(finished_set):
    stream = stream_of(finished_set)
    batches = [stream.batch(step, **PLAIN) for step in range(40)]
    assert np.mean([len(batch.tokens) for batch in batches]) == pytest.approx(TOKENS, rel=0.02)
    assert max(batch.lengths.max() for batch in batches) == 48
    assert sequences_of(stream_of(finished_set, seed=6).batch(0, **PLAIN)) != sequences_of(batches[0])


def test_validation_takes_a_small_set_once(finished_set):
    stream = stream_of(finished_set, tokens=10**6, split="valid")
    shares = [stream.first_step_without_repeats(rank, 3, **PLAIN) for rank in range(3)]
    assert Counter(pair[0] for share in shares for pair in sequences_of(share)) == laid_out(finished_set, "valid")


def test_a_late_step_reads_only_the_blocks_of_its_rank(finished_set, monkeypatch):
    read, numbers = ShardSet.read_block, []
    monkeypatch.setattr(ShardSet, "read_block", lambda *args: numbers.append(args[2]) or read(*args))
    assert len(stream_of(finished_set, tokens=400).batch(10**9, 0, 4).tokens)
    assert len(numbers) <= 4 < ShardSet(str(finished_set)).splits["train"].first_blocks[-1] / 2


def test_pairs_are_cut_and_laid_out_as_the_reference_tokenizer_would(tmp_path):
    rng = random.Random(0)
    talks = [
        [" ".join(sentence(rng, "tea") for _ in range(rng.choice([1, 1, 9, 250]))) for _ in range(4)] for _ in range(9)
    ]
    out = build(
        write_lines(tmp_path / "c.jsonl", ({"turns": t} for t in talks)), tmp_path / "set", max_tokens=40, valid_share=0
    )
    tokenizer, expected = reference_tokenizer(out), Counter()
    for turns, place in itertools.product(talks, (1, 2, 3)):
        pair = tokenizer.encode("\n".join(turns[:place]), turns[place])
        context, label = ([n for n, side in enumerate(pair.sequence_ids) if side == wanted] for wanted in (0, 1))
        cut = {*label[18:], *context[: -(36 - len(label[:18]))]}
        expected[tuple(tuple(x for n, x in enumerate(row) if n not in cut) for row in (pair.ids, pair.type_ids))] += 1
    assert Counter(pair[:2] for pair in whole_epoch(out, **PLAIN)) == expected


def test_masks_follow_berts_rule(one_shard):
    stream, tokenizer = stream_of(one_shard, tokens=200_000), reference_tokenizer(one_shard)
    masked, plain = stream.batch(0), stream.batch(0, masks=False)
    special = [tokenizer.token_to_id(token) for token in ("[PAD]", "[S]", "[MASK]", "Ċ")]
    chosen = masked.targets != NOT_MASKED
    assert (np.where(chosen, masked.targets, masked.tokens) == plain.tokens).all()
    assert not np.isin(masked.targets, special).any()
    assert chosen.sum() / (~np.isin(plain.tokens, special)).sum() == pytest.approx(0.15, abs=0.004)
    shown = masked.tokens[chosen]
    assert (shown == special[2]).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == plain.tokens[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert np.isin(shown, special).sum() == (shown == special[2]).sum()
    assert Counter(whole_epoch(one_shard, 0, false_labels=False)) != Counter(
        whole_epoch(one_shard, 1, false_labels=False)
    )


def labelled(folder, epochs):
    """(input, label, true label, is false) as text, for sets whose pairs are never cut."""
    decode, stream = (
        reference_tokenizer(folder).decode,
        stream_of(folder, tokens=round(epochs * epoch_steps(folder, 1))),
    )

    def sides(pair):
        return [decode(list(side)).strip() for side in (pair[0][: pair[1].index(1)], pair[0][pair[1].index(1) :])]

    drawn, true = (sequences_of(stream.batch(0, masks=False, false_labels=flag)) for flag in (True, False))
    return [(*sides(pair), sides(truth)[1], pair[3]) for pair, truth in zip(drawn, true, strict=True)]


def test_a_false_label_is_never_the_true_one(tmp_path):
    rows = [{"turns": [f"question {n}", ("yes", "YES", "yes", "no", f"{n}")[n % 5]]} for n in range(300)]
    pairs = labelled(build(write_lines(tmp_path / "c.jsonl", rows), tmp_path / "set"), epochs=8)
    assert all((label != truth) == is_false for _, label, truth, is_false in pairs)
    assert np.mean([pair[3] for pair in pairs]) == pytest.approx(0.5, abs=0.04)


def test_another_reply_to_the_same_text_is_no_false_label(tmp_path):
    rows = [{"id": "root", "reply_to": None, "text": "anyone?"}]
    rows += [{"id": n, "reply_to": "root", "text": f"me {n}"} for n in range(20)]
    pairs = labelled(build(write_lines(tmp_path / "c.jsonl", rows), tmp_path / "set"), epochs=2)
    assert len(pairs) == 40 and not any(is_false for *_, is_false in pairs)


def test_neither_length_nor_source_gives_a_false_label_away(tmp_path):
    rng = random.Random(0)
    chats = [{"turns": [f"chat {n} " + "la " * rng.choice([1, 20]) for _ in range(3)]} for n in range(200)]
    # One long book of short sentences, and one short book of long ones.
    books = [
        {"text": " ".join(f"Book {name} {'ho ' * words}number {n} ends." for n in range(count))}
        for name, words, count in (("big", 1, 380), ("small", 25, 20))
    ]
    files = [write_lines(tmp_path / "chats.jsonl", chats), write_lines(tmp_path / "books.jsonl", books)]
    pairs = labelled(build(files, tmp_path / "set", valid_share=0), epochs=10)
    assert all(label.split()[0] == text.split()[0] for text, label, _, _ in pairs)
    assert all(
        (label.split()[1] != text.split()[1]) == is_false for text, label, _, is_false in pairs if "chat" in text
    )
    for source, is_long in itertools.product(("chat", "book"), (False, True)):
        flags = [is_false for _, label, _, is_false in pairs if source in label and (len(label) > 50) == is_long]
        assert np.mean(flags) == pytest.approx(0.5, abs=0.08)


def test_sets_mix_by_weight(finished_set, tmp_path):
    rows = [{"turns": [f"zzz {n}", "zzz zzz" + " z" * (n % 3)]} for n in range(40)]
    with small_blocks():
        other = build(write_lines(tmp_path / "z.jsonl", rows), tmp_path / "set", tokenizer=str(finished_set))
    z = reference_tokenizer(other).token_to_id("z")
    sizes = [epoch_steps(folder) for folder in (finished_set, other)]
    for weights, share in (([1, 3], 0.75), ([], sizes[1] / sum(sizes))):
        stream = stream_of(finished_set, other, weights=weights)
        pairs = [pair[0] for step in range(20) for pair in sequences_of(stream.batch(step, **PLAIN))]
        assert sum(len(p) for p in pairs if p.count(z) > 5) / sum(map(len, pairs)) == pytest.approx(share, abs=0.015)
        shares = [pair for rank in range(3) for pair in sequences_of(stream.batch(7, rank, 3))]
        assert Counter(shares) == Counter(sequences_of(stream.batch(7)))


def test_sets_that_take_turns_give_whole_batches_in_their_own_order_on_any_ranks(finished_set):
    turns = stream_of(finished_set, finished_set, weights=[3, 1], one_set=True)
    batches = [turns.batch(step) for step in range(8)]
    assert [set(batch.sets.tolist()) for batch in batches] == [{0}, {0}, {0}, {1}] * 2
    alone = stream_of(finished_set)
    first_set = [batch for batch in batches if batch.sets[0] == 0]
    assert list(map(sequences_of, first_set)) == [sequences_of(alone.batch(step)) for step in range(6)]
    shares = [pair for rank in range(3) for pair in sequences_of(turns.batch(7, rank, 3))]
    assert Counter(shares) == Counter(sequences_of(batches[7]))
