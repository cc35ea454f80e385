"""The same gradient on any layout, for each head: real DeepSpeed against the plain model on the global batch."""

import copy
import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

from finetune.config import FinetuneConfig
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.model import heads
from finetune.model.head_config import HeadConfig
from finetune.model.heads.head import VectorModule
from finetune.model.heads.vector_modules import is_module_weight
from finetune.model.texts import TextFormat, Tokens
from finetune.model.towers import pack
from finetune.objectives import OBJECTIVES
from finetune.objectives.objective import TrainingSet
from finetune.ragged import Ragged
from finetune.training.starting_model import assemble
from finetune.training.task import accumulate_gradient, filler, passes_needed
from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.zero import internals
from pretrain.engine.zero.engine import Engine, zero_config_on
from pretrain.model.encoder import tune_for_training
from pretrain.model.packing import split_by_length, token_indices
from shards.tokenizer import SpecialTokens
from tests.finetune import paper
from tests.processes import on_ranks

FORMAT = TextFormat(SpecialTokens([1], [1, 1], [1], [1], 1, 1, 2), 14, 6)
MAIN_HEADS = tuple(heads.HEADS)
HEADS = {
    **{name: {"arch": name} for name in MAIN_HEADS},
    "turns": {"arch": "turns", "turns": 2, "shared_tower": True},
    "bi, first": {"arch": "bi", "reduction": "first"},
    "bi, shared": {"arch": "bi", "reduction": "mean-first", "shared_tower": True},
    "poly, first": {"arch": "poly", "code_kind": "first", "codes": 8, "freeze_embeddings": True},
    "poly, last": {"arch": "poly", "code_kind": "last", "codes": 8, "top_layers": 1},
    "poly, last and first": {
        "arch": "poly",
        "code_kind": "last-and-first",
        "codes": 8,
        "activation_checkpointing": True,
    },
    "bi, modules": {"arch": "bi", "reduction": "first+mean", "normalize": True, "keep_modules": True},
    "poly, modules": {"arch": "poly", "keep_modules": True},
    "late, projected": {"arch": "late", "token_width": 6, "shared_tower": True},
    "poly, padded": {"arch": "poly", "model_type": "electra"},
    "cross, padded": {"arch": "cross", "model_type": "electra"},
    "cross, first": {"arch": "cross", "reduction": "first"},
}
WHOLE, CACHED = 10_000, 40


def make_examples(count):
    """Texts spell their tokens. Some examples share a response, and two share a context."""
    rng = np.random.default_rng(0)

    def text():
        return " ".join(map(str, rng.integers(3, 40, rng.integers(1, 7))))

    examples = [
        Example([text() for _ in range(1 + row % 3)], [text()], [text() for _ in range(1 + row % 2)])
        for row in range(count)
    ]
    if count > 4:
        examples[1] = Example(examples[1].context, examples[0].responses, examples[1].negatives)
        examples[4] = Example(examples[2].context, examples[4].responses, examples[3].responses)
    return examples


def tokens_of(text):
    return list(map(int, text.split()))


def training_set(examples, held_out=0, text_format=FORMAT):
    tokens = Ragged.from_rows([tokens_of(text) for text in examples.all_texts()])
    return TrainingSet(examples, Tokens(tokens, tokens), text_format, held_out=held_out)


def config_of(keys):
    return FinetuneConfig.build(FinetuneConfig.upgraded({"train": "x", **keys}))


def batches_of(data, config):
    """A function of the step, the rank and the number of ranks."""
    return partial(OBJECTIVES[config.objective].batch, data, config)


def set_up(keys, count, dropout=0.0):
    keys = dict(keys)
    model_type = keys.pop("model_type", "bert")
    config = config_of({"global_batch_size": count, "codes": 3, "reduction_tokens": 4, "clip_norm": 0, **keys})
    head_config = HeadConfig(
        config.arch,
        config.codes,
        config.code_kind,
        config.reduction,
        4,
        config.shared_tower,
        0.7,
        replace(FORMAT, turns=config.turns),
        token_width=config.token_width,
    )
    if config.keep_modules:
        head_config = replace(head_config, modules=(VectorModule("dense", 6, "tanh"),), normalize=config.normalize)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
    original = AutoModel.from_config(
        AutoConfig.for_model(
            model_type,
            vocab_size=41,
            **sizes,
            initializer_range=0.2,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        )
    )
    model = assemble(head_config, copy.deepcopy(original), config.top_layers, config.freeze_embeddings)
    for name, value in model.head.named_parameters():
        if is_module_weight(name) or not value.any():
            torch.nn.init.normal_(value, std=0.3)
    for tower in model.towers.values():
        tune_for_training(tower, config.activation_checkpointing, config.cpu_kernels)
    return (
        config,
        model,
        original,
        batches_of(training_set(ExampleSet.of(make_examples(count)), 0, head_config.text_format), config),
    )


def plain_gradient(model, original, count):
    head_config, examples = model.config.to_json(), make_examples(count)
    towers = {name: copy.deepcopy(original) for name in model.towers}
    head = {name: value.detach().clone().requires_grad_() for name, value in model.head.named_parameters()}
    contexts = [tokens_of(" 2 ".join(example.context))[-14:] for example in examples]
    losses = []
    if model.config.head.reads_pairs:
        for context, example in zip(contexts, examples, strict=True):
            labels = [tokens_of(text) for text in example.responses + example.negatives]
            pairs = [[1, *context, 1, 1, *label, 1] for label in labels]
            segments = [[0] * (len(context) + 2) + [1] * (len(label) + 2) for label in labels]
            losses.append(-paper.cross_scores(towers["context"], head, head_config, pairs, segments).log_softmax(0)[0])
    else:
        texts = [example.responses[0] for example in examples] + [
            text for example in examples for text in example.negatives
        ]
        sequences = [[[1, *own, 1] for own in side] for side in (contexts, map(tokens_of, texts))]
        if model.text_format.turns:
            sequences[0] = [[[1, *tokens_of(turn), 1] for turn in example.context] for example in examples]
        scores = paper.dual_scores(list(towers.values()), head, head_config, *sequences)
        for row, example in enumerate(examples):
            right = {other.responses[0] for other in examples if other.context == example.context}
            kept = [row, *(column for column, text in enumerate(texts) if text not in right)]
            losses.append(-scores[row, kept].log_softmax(0)[0])
    loss = torch.stack(losses).mean()
    loss.backward()
    named = {
        f"towers.{side}.{name}": value for side, tower in towers.items() for name, value in tower.named_parameters()
    }
    return loss.item(), {
        name: value.grad for name, value in {**named, **{f"head.{k}": v for k, v in head.items()}}.items()
    }


def engine_gradient(config, model, batches, ranks, micro_batch_tokens):
    """Read off Adam's first moment, which is the gradient that the update really used."""
    engine = Engine(model, config, zero_config_on(ranks.device, config), ranks, micro_batch_tokens)
    engine.step_number = 1
    batch = batches(0, ranks.rank, ranks.size)
    needed = ranks.gather(passes_needed(config, batch, micro_batch_tokens, model.is_padded))
    passes = [max(each) for each in itertools.zip_longest(*needed, fillvalue=0)]
    loss = accumulate_gradient(engine, config, batch, passes).loss
    norm, _ = engine.step(0.0)
    internals.link_optimizer_state(engine.deepspeed)
    moments = {
        name: internals.get_full(engine.deepspeed, value, "exp_avg").cpu() / (1 - config.beta1)
        for name, value in engine.trained.items()
    }
    return sum(ranks.gather(loss.item())) / config.global_batch_size, moments, float(norm)


def distance(found, expected):
    wanted = torch.cat([expected[name].flatten() for name in found])
    return float((torch.cat([value.flatten() for value in found.values()]) - wanted).norm() / wanted.norm()), float(
        wanted.norm()
    )


def should_train(name, keys):
    """For a parameter of the two-layer BERT, or of a head."""
    if name.startswith("head."):
        return True
    if keys.get("top_layers") == 1:
        return ".encoder.layer.1." in name
    return ".pooler." not in name and not (keys.get("freeze_embeddings") and ".embeddings." in name)


def compare_with_plain(cases, precision="fp32", ds_config=None):
    ranks, errors = Ranks.join(find_placement(), 2), {}
    for head, stage, micro_batch_tokens, count in cases:
        keys = {**HEADS[head], "zero_stage": stage, "precision": precision, "ds_config": ds_config}
        config, model, original, batches = set_up(keys, count)
        expected_loss, expected = plain_gradient(model, original, count)
        loss, found, norm = engine_gradient(config, model, batches, ranks, micro_batch_tokens)
        assert set(found) == {name for name in expected if should_train(name, keys)}, head
        error, expected_norm = distance(found, expected)
        errors[head, stage, micro_batch_tokens, count] = max(
            error, abs(norm / expected_norm - 1), abs(loss / expected_loss - 1)
        )
    return errors


CASES = {
    (1, "all heads"): [(head, 1, micro, 7) for head in HEADS for micro in (WHOLE, CACHED)],
    (2, "cached"): list(itertools.product(MAIN_HEADS, range(4), [CACHED], [7])),
    (2, "the rest"): [
        *itertools.product(MAIN_HEADS, range(4), [WHOLE], [7]),
        *((head, stage, CACHED, 7) for head in HEADS if head not in MAIN_HEADS for stage in (2, 3)),
    ],
    # With two examples, one of three ranks has nothing. At 90 tokens some of a cross-encoder's examples share a pass.
    (3, "uneven"): [*itertools.product(MAIN_HEADS, (2, 3), [CACHED], [2]), ("cross", 3, 90, 7), ("poly", 1, CACHED, 7)],
}
SLOW = {(2, "the rest"), (3, "uneven")}


@pytest.mark.parametrize(
    ("ranks", "group"), [pytest.param(*key, marks=pytest.mark.slow) if key in SLOW else key for key in CASES]
)
def test_gradient_norm_and_loss_equal_the_plain_models(ranks, group):
    errors = on_ranks(ranks, compare_with_plain, CASES[ranks, group])[0]
    assert len(errors) == len(CASES[ranks, group])
    assert {case: error for case, error in errors.items() if not error < 1e-4} == {}


def test_bf16_gives_the_gradient_within_its_rounding():
    errors = on_ranks(2, compare_with_plain, [(head, 2, CACHED, 7) for head in MAIN_HEADS], "bf16")[0]
    assert max(errors.values()) < 0.1, errors


def compare_replayed_dropout():
    """The reference keeps every chunk's graph, under the seeds that the engine gives to the chunks."""
    ranks, errors = Ranks.join(find_placement(), 2), {}
    for head, stage in itertools.product((*MAIN_HEADS, "poly, last and first"), (2, 3)):
        reads_pairs = heads.HEADS[HEADS[head]["arch"]].reads_pairs
        config, model, _, batches = set_up({**HEADS[head], "zero_stage": stage}, 2 if reads_pairs else 7, dropout=0.3)
        reference, seeds, seed = copy.deepcopy(model).train(), {}, Engine.seed_dropout

        def recording(engine, chunk, seeds=seeds, seed=seed):
            seed(engine, chunk)
            seeds[chunk] = torch.initial_seed()

        Engine.seed_dropout = recording
        _, found, _ = engine_gradient(config, model, batches, ranks, 20)
        Engine.seed_dropout = seed
        assert len(set(seeds.values())) == len(seeds) > 1
        own_batches = [batches(0, rank, ranks.size) for rank in range(ranks.size)]
        outputs = [
            whole_outputs(reference, batch.sides, own_seeds)
            for batch, own_seeds in zip(own_batches, ranks.gather(seeds), strict=True)
        ]
        if reads_pairs:
            loss = sum(-scores.log_softmax(0)[0] for ((scores,),) in outputs)
        else:
            lengths = np.concatenate([batch.sides[1].lengths for batch in own_batches])
            candidates = reference.as_candidates(torch.cat([vectors for _, (vectors,) in outputs]), lengths)
            contexts = (
                reference.as_contexts(side, batch.sides[0])
                for (side, _), batch in zip(outputs, own_batches, strict=True)
            )
            scores = torch.cat([reference.scoring.score(side, candidates) for side in contexts])
            excluded = torch.from_numpy(np.concatenate([batch.labels.excluded for batch in own_batches]))
            targets = torch.from_numpy(np.concatenate([batch.labels.targets for batch in own_batches]))
            loss = torch.nn.functional.cross_entropy(scores.masked_fill(excluded, -torch.inf), targets, reduction="sum")
        (loss / config.global_batch_size).backward()
        errors[head, stage] = distance(found, {name: value.grad for name, value in reference.named_parameters()})[0]
    return errors


def whole_outputs(model, sides, seeds):
    """Each side's tensors in the order of its texts, from a pass for each seed."""
    chunks, found = [split_by_length(side.lengths, len(seeds)) for side in sides], [[] for _ in sides]
    output_rows = [
        [token_indices(side.lengths, texts) if model.config.head.per_token else texts for texts in own]
        for side, own in zip(sides, chunks, strict=True)
    ]
    for number, rows in enumerate(zip(*chunks, strict=True)):
        torch.manual_seed(seeds[number])
        texts = [side.take(own) if len(own) else filler([2]) for side, own in zip(sides, rows, strict=True)]
        for parts, tensors, own in zip(
            found, model(*(pack(each, model.device) for each in texts)), output_rows, strict=True
        ):
            parts.append([tensor[: len(own[number])] for tensor in tensors])
    return [
        [torch.cat(pieces)[np.concatenate(own).argsort()] for pieces in zip(*parts, strict=True)]
        for parts, own in zip(found, output_rows, strict=True)
    ]


@pytest.mark.slow
def test_caching_replays_dropout():
    errors = on_ranks(2, compare_replayed_dropout)[0]
    assert max(errors.values()) < 1e-4, errors


def test_batches_are_the_same_on_any_ranks_and_each_example_comes_once_an_epoch():
    examples = ExampleSet.of(Example([f"{row + 3}"], [f"{row % 5 + 3} 3"]) for row in range(12))
    batches = batches_of(
        training_set(examples), config_of({"arch": "cross", "global_batch_size": 8, "drawn_negatives": 5})
    )

    def groups(step, ranks):
        parts = [batches(step, rank, ranks) for rank in range(ranks)]
        return [
            [batch.sides[0].tokens[row].tolist() for row in range(start, end)]
            for batch in parts
            for start, end in itertools.pairwise(batch.labels)
        ]

    steps = [groups(step, 1) for step in range(3)]
    assert all(groups(step, ranks) == steps[step] for step in range(3) for ranks in (2, 3, 32))
    seen = [group[0][1] for step in steps for group in step]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(3, 15))
    assert seen[:12] != seen[12:]
    assert all(len(group) == 6 and group[0] not in group[1:] for step in steps for group in step)


@pytest.mark.parametrize(
    ("arch", "drawn"),
    [
        ("poly", [6, 4, 6, 5, 4, 7, 8, 5, 3, 3, 6, 5, 5, 8, 5, 6]),
        ("cross", [6, 4, 3, 4, 6, 5, 4, 7, 8, 5, 3, 15, 4, 3, 6, 5, 5, 8, 6]),
    ],
)
def test_candidates_are_drawn_as_in_version_1_so_that_its_runs_resume(arch, drawn):
    examples = ExampleSet.of(
        Example([f"{row + 3}"], [f"{row % 4 + 3}", f"{row + 10}"][: 1 + row % 2], ["5", "6", "7", "8"][: row % 3 * 2])
        for row in range(6)
    )
    keys = {"arch": arch, "hard_negatives": 3, "drawn_negatives": 2, "global_batch_size": 6}
    batch = batches_of(training_set(examples), config_of(keys))(1, 0, 1)
    texts = batch.sides[-1].tokens
    assert texts.values[texts.bounds[1:] - 2].tolist() == drawn
