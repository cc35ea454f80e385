"""The tuned forward and backward passes against transformers' padded ones."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel, BertForPreTraining

from polyenc import UserError
from pretrain.model import vocabulary_loss
from pretrain.model.attention import disagreement, efficient_attention, portable_attention
from pretrain.model.cpu_kernels.attention import cpu_attention
from pretrain.model.cpu_kernels.dropout import QuickDropout, draw_kept
from pretrain.model.encoder import encode, pack_layers, set_dropout, training_flops, tune_for_training
from pretrain.model.encoders import ENCODERS
from pretrain.model.layers import draw_keys, keyed_dropout
from pretrain.model.packing import Packed, chunks_needed, split_by_length
from pretrain.model.vocabulary_loss import summed_loss
from pretrain.pretraining_model import PretrainingInputs, PretrainingModel
from shards.shard_set import ShardSet
from shards.stream.batches import NOT_MASKED, PairStream
from tests.pretrain.plain import padded, reference_losses, reference_outputs

CPU = torch.device("cpu")
LENGTHS = np.array([1, 5, 5, 5, 17, 2, 9, 9])
# ELECTRA has no row.
KINDS = [*ENCODERS, "electra"]
PACKED = [kind for kind, encoder in ENCODERS.items() if encoder.packing]
POSITIONS = torch.tensor([52, 0, 3, 16, 17, 40])
# A token sees two on each side, so most texts are longer than the window. The third layer is global again.
MODERNBERT_KEYS = {"local_attention": 4, "num_hidden_layers": 3, "global_attn_every_n_layers": 2}
MODERNBERT_KEYS |= {f"{name}_token_id": 0 for name in ("pad", "cls", "sep", "bos", "eos")}
OWN_KEYS = {"modernbert": MODERNBERT_KEYS}


def texts(lengths=LENGTHS):
    rng = np.random.default_rng(0)
    return Packed.of(rng.integers(2, 50, lengths.sum()), rng.integers(0, 2, lengths.sum()), lengths, CPU)


def reference_model(kind, dropout=0.0, **keys):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "initializer_range": 0.2}
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 48}
    segments = {"type_vocab_size": 1} if "roberta" in kind else {}
    config = AutoConfig.for_model(kind, vocab_size=50, **(sizes | inner | segments | OWN_KEYS.get(kind, {}) | keys))
    set_dropout(config, dropout, dropout)
    torch.manual_seed(0)
    return AutoModel.from_config(config, attn_implementation="eager").train()


def tuned(stock, activation_checkpointing=False, cpu_kernels=True):
    model = copy.deepcopy(stock)
    pack_layers(model)
    tune_for_training(model, activation_checkpointing, cpu_kernels)
    return model


def with_gradients(model, outputs):
    model.zero_grad()
    (outputs * torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))).sum().backward()
    return {"outputs": outputs, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


@pytest.mark.parametrize("positions", [None, POSITIONS], ids=["everywhere", "at some positions"])
@pytest.mark.parametrize("kind", KINDS)
def test_packed_texts_give_the_padded_outputs_and_gradients(kind, positions):
    stock, packed = reference_model(kind), texts()
    model, mask = tuned(stock), padded(np.ones(LENGTHS.sum()), LENGTHS)
    segments = (
        {"token_type_ids": padded(packed.segments, LENGTHS)} if getattr(stock.config, "type_vocab_size", 0) > 1 else {}
    )
    tokens = padded(packed.tokens, LENGTHS, stock.config.pad_token_id)
    expected = stock(tokens, attention_mask=mask, **segments).last_hidden_state[mask.bool()]
    torch.testing.assert_close(
        with_gradients(model, encode(model, packed, positions)),
        with_gradients(stock, expected if positions is None else expected[positions]),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("cpu_kernels", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_dropout_follows_the_seed_alone(kind, cpu_kernels):
    stock, packed = reference_model(kind, dropout=0.2), texts()

    def run(model, seed):
        torch.manual_seed(seed)
        return encode(model, packed)

    model, recomputing = (
        tuned(stock, False, cpu_kernels),
        tuned(stock, stock.supports_gradient_checkpointing, cpu_kernels),
    )
    first = with_gradients(model, run(model, 1))
    with torch.no_grad():
        assert torch.equal(run(model, 1), first["outputs"])
        assert not torch.equal(run(model, 2), first["outputs"])
    torch.testing.assert_close(with_gradients(recomputing, run(recomputing, 1)), first, rtol=0, atol=0)
    # In training mode, this holds only if the row names all of its dropouts.
    torch.testing.assert_close(run(model.eval(), 1), encode(tuned(reference_model(kind), False, cpu_kernels), packed))


def test_activation_checkpointing_keeps_less():
    def kept_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            encode(model, texts())
        return sum(sizes)

    stock = reference_model("bert")
    assert kept_bytes(tuned(stock, activation_checkpointing=True)) < kept_bytes(tuned(stock)) / 3


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.999])
def test_dropout_has_its_exact_probability(probability):
    torch.manual_seed(0)
    count = 20_000_001  # Enough to tell 0.1 from 26 / 256.
    kept = draw_kept(count, probability).numpy().view(bool)
    for share, expected in ((kept.mean(), 1 - probability), ((kept[1:] & kept[:-1]).mean(), (1 - probability) ** 2)):
        assert abs(share - expected) < 6 * (expected * (1 - expected) / count) ** 0.5


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5])
def test_keyed_dropout_has_its_probability_and_no_pattern(probability):
    torch.manual_seed(0)
    outputs = keyed_dropout(torch.ones(4000, 768), probability, *draw_keys(4000, 768, CPU))
    assert outputs.unique().tolist() == [0, pytest.approx(1 / (1 - probability))]
    noise = ((outputs == 0).double() - probability) / (probability * (1 - probability)) ** 0.5
    # A sum of two keys would show in the four corners of a rectangle.
    corners = noise[1:, 1:] * noise[1:, :-1] * noise[:-1, 1:] * noise[:-1, :-1]
    for values in (noise, noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1], corners):
        assert abs(values.mean()) < 5 / values.numel() ** 0.5
    for axis in (0, 1):
        assert noise.sum(axis).var() == pytest.approx(noise.shape[axis], rel=0.25)


def test_dropout_scales_what_it_keeps_in_both_passes():
    values = (torch.rand(50, 40) + 1).requires_grad_()
    outputs = QuickDropout(0.25)(values)
    outputs.sum().backward()
    assert 0 < (outputs == 0).sum() < 1000
    torch.testing.assert_close(values.grad, (outputs != 0) / 0.75)
    torch.testing.assert_close(outputs, values * values.grad)


@pytest.mark.parametrize("window", [None, 3])
def test_attention_with_dropout_equals_the_formula_under_the_same_mask(window):
    packed, heads = texts(), 3
    inputs = [torch.randn(LENGTHS.sum(), heads, 8, requires_grad=True) for _ in range(3)]
    torch.manual_seed(5)
    fast = cpu_attention(*inputs, packed, 0.3, 0.4, window)
    torch.manual_seed(5)
    masks = draw_kept(heads * int((LENGTHS**2).sum()), 0.3).split((heads * LENGTHS**2).tolist())
    outputs = []
    for query, key, value, mask in zip(*(part.split(LENGTHS.tolist()) for part in inputs), masks, strict=True):
        seen = torch.ones(len(query), len(query)).tril(window or 99).triu(-(window or 99))
        weights = (0.4 * torch.einsum("ihw,jhw->hij", query, key) + seen.log()).softmax(-1)
        outputs.append(torch.einsum("hij,jhw->ihw", weights * mask.view_as(weights) / 0.7, value))
    plain, direction = torch.cat(outputs), torch.randn_like(fast)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (fast, plain)))


def test_the_check_of_a_fast_kernel_tells_right_from_wrong():
    def across_texts(query, key, value, packed, dropout, scale, window):
        return portable_attention(query, key, value, texts(np.array([len(query)])), dropout, scale)

    def without_dropout(query, key, value, packed, dropout, scale, window):
        return portable_attention(query, key, value, packed, 0.0, scale)

    def missing(*_):
        raise NotImplementedError("no kernel")

    kernels = (portable_attention, cpu_attention, across_texts, without_dropout, missing)
    torch.manual_seed(0)
    assert [disagreement(kernel, CPU, torch.bfloat16, 64) for kernel in kernels] == [
        None, None, "its output or gradient differs", "its dropout is wrong", "no kernel",
    ]  # fmt: skip

    def changing(window):
        return lambda *inputs: portable_attention(*inputs[:-1], window(inputs[-1]))

    kernels = (cpu_attention, changing(lambda _: None), changing(lambda w: w + 1), changing(lambda w: w - 1))
    problems = [disagreement(kernel, CPU, torch.bfloat16, 64, has_window=True) for kernel in kernels]
    assert problems == [None, *["its output or gradient differs"] * 3]


@pytest.mark.parametrize("rows", [0, 1, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_chunked_loss_is_cross_entropy_in_fp32(rows, dtype, monkeypatch):
    monkeypatch.setitem(vocabulary_loss._CHUNK_LOGITS, "cpu", 1)
    logits, targets = (torch.randn(rows, 5) * 9).to(dtype).requires_grad_(), torch.randint(5, (rows,))
    loss, right, _ = summed_loss(logits.clone(), targets)
    expected = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
    assert right == (logits.argmax(-1) == targets).sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * part, logits) for part in (loss, expected)))


@pytest.fixture
def batch(small_shards):
    return PairStream([ShardSet(str(small_shards))], 500, 0).batch(0)


def test_both_heads_equal_stock_bert_for_pretraining(toy_bert, batch):
    stock = BertForPreTraining.from_pretrained(toy_bert)
    model, inputs = PretrainingModel(copy.deepcopy(stock)), PretrainingInputs.of(batch, ["mlm", "next"], CPU)
    token_logits, next_logits = model(inputs).values()
    expected, vocabulary = reference_outputs(stock, batch), stock.config.vocab_size
    masked = padded(batch.targets, batch.lengths, NOT_MASKED) != NOT_MASKED
    assert token_logits.shape == (masked.sum(), -(-vocabulary // 64) * 64)
    torch.testing.assert_close(token_logits[:, :vocabulary], expected.prediction_logits[masked])
    torch.testing.assert_close(next_logits, expected.seq_relationship_logits)
    loss = summed_loss(token_logits, inputs.labels["mlm"])[0] / len(token_logits)
    loss += summed_loss(next_logits, inputs.labels["next"])[0] / len(next_logits)
    torch.testing.assert_close(with_gradients(model, loss), with_gradients(stock, sum(reference_losses(stock, batch))))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", [kind for kind, encoder in ENCODERS.items() if encoder.pretraining])
def test_the_pretraining_model_keeps_the_names_of_the_parameters(kind, tied):
    config = reference_model(kind).config
    config.tie_word_embeddings = tied
    original = getattr(transformers, ENCODERS[kind].pretraining.model_class)(config)
    names = [name for name, _ in original.named_parameters()]
    assert [name for name, _ in PretrainingModel(original).named_parameters()] == names


def counted_flops(forward):
    onednn = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    formulas = {onednn: lambda rows, weight, *_, **__: 2 * rows.numel() * weight[0]} if onednn else {}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        forward().sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("positions", [None, POSITIONS], ids=["everywhere", "at some positions"])
@pytest.mark.parametrize("kind", PACKED)
def test_the_flops_that_mfu_counts_are_those_that_run(kind, positions):
    keys = {"local_attention": 128} if kind == "modernbert" else {}  # The CPU's kernel masks whole squares.
    model, outputs = tuned(reference_model(kind, dropout=0.1, **keys)), None if positions is None else len(positions)
    assert counted_flops(lambda: encode(model, texts(), positions)) == training_flops(model.config, LENGTHS, outputs)


@pytest.mark.parametrize("kind", [kind for kind in ENCODERS if kind not in PACKED])
def test_the_flops_of_a_padded_encoder_are_those_of_texts_that_need_no_padding(kind):
    model, lengths = tuned(reference_model(kind)), np.array([6, 6, 6])
    model.pooler = None  # No loss reads it.
    assert counted_flops(lambda: encode(model, texts(lengths))) == training_flops(model.config, lengths)


@pytest.mark.parametrize("kind", [kind for kind, encoder in ENCODERS.items() if encoder.pretraining])
def test_the_flops_of_each_pretraining_head_are_those_that_run(kind):
    pretraining, config = ENCODERS[kind].pretraining, reference_model(kind).config
    model, outputs = getattr(transformers, pretraining.model_class)(config), torch.ones(7, 32, requires_grad=True)
    for head in pretraining.heads.values():
        assert counted_flops(partial(head.logits, model, outputs)) == 6 * 7 * head.multiplications(config)


@pytest.mark.parametrize("kind", [kind for kind in PACKED if kind != "modernbert"])
def test_a_config_that_the_packed_layer_would_ignore_is_refused(kind):
    for key, value in {"sliding_window": 4, "position_embedding_type": "relative_key", "is_decoder": True}.items():
        stock = reference_model(kind)
        stock.config.update({key: value})
        with pytest.raises(UserError, match=f"{key}={value} in its config.json"):
            pack_layers(stock)
    stock.config.update({"sliding_window": None, "position_embedding_type": "absolute", "is_decoder": False})
    pack_layers(stock)


def test_chunks_hold_each_text_once_and_about_equal_tokens():
    lengths = np.random.default_rng(0).integers(1, 40, 100)
    for count in (1, 3, 7, 200):
        chunks = split_by_length(lengths, count)
        assert len(chunks) == count
        assert sorted(np.concatenate(chunks)) == list(range(100))
        assert max(lengths[chunk].sum() for chunk in chunks) <= lengths.sum() / count + lengths.max()


@pytest.mark.parametrize("limit", [400, 1000, 26_485])
def test_padded_passes_stay_within_the_limit(limit):
    sides = [np.array([362, *[20] * 128]), np.random.default_rng(0).integers(1, 30, 129)]
    count = chunks_needed(sides, limit, padded=True)
    for more in (0, 3):  # Another rank may need more passes.
        chunks = [split_by_length(lengths, count + more, padded=True) for lengths in sides]
        assert all(sorted(np.concatenate(side)) == list(range(129)) for side in chunks)
        for rows in zip(*chunks, strict=True):
            tokens = sum(len(taken) * lengths[taken].max(initial=0) for lengths, taken in zip(sides, rows, strict=True))
            assert tokens <= limit + 362
    assert count <= 3 + 2 * sum(map(sum, sides)) // limit


@pytest.mark.parametrize("window", [0, 3, 64, 100])
@pytest.mark.parametrize("lengths", [[1], [64], [5, 200, 1, 70, 44]])
def test_banded_attention_is_attention_within_the_window_and_the_text(lengths, window):
    inputs = torch.randn(3, sum(lengths), 2, 8, dtype=torch.float64, requires_grad=True)
    packed, position = texts(np.array(lengths)), torch.arange(sum(lengths))
    text = torch.repeat_interleave(torch.tensor(lengths))
    is_seen = (text[:, None] == text) & ((position[:, None] - position).abs() <= window)
    weights = torch.einsum("qhd,khd->hqk", *inputs[:2]).masked_fill(~is_seen, -torch.inf).softmax(-1)
    both = efficient_attention(*inputs, packed, 0.0, 1.0, window), torch.einsum("hqk,khd->qhd", weights, inputs[2])
    torch.testing.assert_close(*((output, *torch.autograd.grad(output.sin().sum(), inputs)) for output in both))
