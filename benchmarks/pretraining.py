"""Pre-training speed and memory against transformers' Trainer, and two ranks against one.

All contenders train the same model on pairs of the same set, with equal precision and threads. BERT has joint
objectives and dropout. ModernBERT has MLM alone and no dropout, as it was released.
"""

import json
import re
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import harmonic_mean

import numpy as np

from benchmarks.contenders import FREES_MEMORY, contender, one_device, per_second, polyenc_loop, race, trainer_loop
from polyenc_core.console import format_bytes, log, say, show_table
from polyenc_core.processes import usable_cores
from pretrain.config import PretrainConfig
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream

OURS, PADDED, GROUPED = "polyenc", "Trainer, padded", "Trainer, grouped by length"
COMPILED = "Trainer, grouped and compiled"
PEERS = {"padded": PADDED, "grouped": GROUPED, "compiled": COMPILED}
PRODUCT_SECONDS = 3
RECIPES = {"bert": {"objectives": "joint"}, "modernbert": {"objectives": "mlm", "dropout": 0}}
# An operator counts under the first pattern that its name matches.
KINDS_OF_WORK = {
    "Matrix products of the linear layers": r"aten::(add)?mm$|_linear_pointwise",
    "Attention's products and softmax": r"(?i)bmm|attention|::_softmax",
    "Copies, clipping and Adam": r"copy_|::cat|adam|vector_norm",
    "GELU, layer norm, dropout, bias and the rest": "",
}


def pretrain_words(args, out, batch_tokens, **keys):
    uninterrupted = {"valid_tokens": 1, "valid_steps": 10**9, "save_minutes": 10**9}
    keys = {"encoder": args.encoder, "optimizer": "adam", **RECIPES[args.encoder], **uninterrupted, **keys}
    words = ["pretrain", "--data", args.data, "--out", out, "--size", args.size or "base", "--steps", 10**6]
    return [*words, "--global-batch-tokens", batch_tokens, *(f"--set={key}={value}" for key, value in keys.items())]


def peer_batches(shards, batch_tokens, pairs, count, warm_up, predicts_next):
    """Batches in the stream's order, and in that of Trainer's own sampler for grouping by length."""
    import torch
    from transformers.trainer_pt_utils import get_length_grouped_indices

    stream, examples, groups = PairStream([shards], batch_tokens, seed=0), [], max(200, count + warm_up + 1)
    for step in range(2 * groups):
        batch = stream.batch(step, masks=False, false_labels=predicts_next)
        rows = (np.split(row, batch.lengths.cumsum()[:-1]) for row in (batch.tokens, batch.segments))
        examples += [
            {"input_ids": ids.tolist(), "token_type_ids": segments.tolist(), "next_sentence_label": int(is_false)}
            if predicts_next
            else {"input_ids": ids.tolist()}
            for ids, segments, is_false in zip(*rows, batch.is_false, strict=False)
        ]
    lengths = [len(example["input_ids"]) for example in examples[: groups * pairs]]
    order = get_length_grouped_indices(lengths, pairs, generator=torch.Generator().manual_seed(0))
    grouped = sorted(np.reshape(order, (groups, pairs)).tolist(), key=lambda rows: sum(lengths[row] for row in rows))
    # That sampler starts with the longest texts, so a short run takes batches from evenly spaced ranks instead.
    # So does the warm-up, in which a compiler must meet every kind of shape.
    picked = [*((np.arange(warm_up) + 0.5) / warm_up), *((np.arange(count) + 0.5) / count), 0.5]
    return {
        PADDED: [examples[step * pairs : (step + 1) * pairs] for step in range(len(picked))],
        GROUPED: [[examples[row] for row in grouped[int(rank * groups)]] for rank in picked],
    }


def padding_share(batches):
    lengths = np.array([[len(pair["input_ids"]) for pair in batch] for batch in batches])
    return 1 - lengths.mean() / lengths.max(1).mean()


class ProductRates:
    """The device's FLOP/s in large matrix products by its quickest library, sampled throughout a race."""

    def __init__(self, device, dtype):
        self._device, self._dtype = device, dtype
        self._rates = {(2048, 768, 3072): [], (2048, 2048, 2048): []} if device.type == "cpu" else {}

    def sample(self):
        import torch

        from pretrain.engine.hardware.memory import reuse_freed_memory
        from pretrain.model.cpu_kernels.linear import onednn_is_quicker, onednn_product

        reuse_freed_memory()  # Page faults would lower the rate.
        for (rows, inner, columns), rates in self._rates.items():
            left, right, out = torch.randn(rows, inner), torch.randn(inner, columns), torch.ones(rows, columns)
            product = partial(torch.mm, left, right, out=out)
            if onednn_is_quicker():
                product = partial(onednn_product, left, right.T.contiguous())
            deadline = time.perf_counter() + PRODUCT_SECONDS / len(self._rates)
            while (started := time.perf_counter()) < deadline:
                product()
                rates.append(2 * rows * inner * columns / (time.perf_counter() - started))

    def by_name(self):
        """Each is of the better shape, since a low figure here would flatter the share."""
        from pretrain.timing import peak_flops

        if not self._rates:
            return {"peak": peak_flops(self._device, self._dtype)}
        rates = self._rates.values()
        return {"sustained product": max(map(harmonic_mean, rates)), "fastest single product": max(map(max, rates))}


def show_profile(turn):
    seconds = Counter(dict.fromkeys(KINDS_OF_WORK, 0.0))
    for operator, own in turn.operators.items():
        seconds[next(kind for kind, pattern in KINDS_OF_WORK.items() if re.search(pattern, operator))] += own
    seconds["In no operator: Python, and waiting"] = turn.seconds - seconds.total()
    say()
    show_table([(kind, f"{own / turn.seconds:.1%}") for kind, own in seconds.items()], (f"{OURS}'s work", "time"))


def speed(args, device, folder):
    from pretrain.engine.zero.engine import DTYPES, zero_config_on
    from pretrain.starting_model import write_model_config

    shards = ShardSet(args.data)
    config = PretrainConfig(data=[args.data], encoder=args.encoder, size=args.size or "base", **RECIPES[args.encoder])
    on_gpu, precision = device.type == "cuda", zero_config_on(device, config).precision
    pairs, steps = args.pairs or (200 if on_gpu else 16), args.steps or (20 if on_gpu else 1)
    batch_tokens = round(pairs * shards.manifest["train"]["tokens"] / shards.manifest["train"]["pairs"])
    batches = peer_batches(shards, batch_tokens, pairs, args.rounds * steps, steps, config.objectives == "joint")
    write_model_config(folder / "blueprint", config, [shards])
    batches[COMPILED] = batches[GROUPED]
    batches = {
        PEERS[name]: batches[PEERS[name]] for name in args.against or (PEERS if on_gpu else ["padded", "grouped"])
    }
    rates, options = ProductRates(device, DTYPES[precision]), {"threads": usable_cores(), "env": one_device()}
    # One pass a step, as for Trainer.
    keys = {"micro_batch_tokens": 9 * batch_tokens, "zero_stage": json.dumps(args.zero_stage)}
    with contender(polyenc_loop, pretrain_words(args, folder / "run", batch_tokens, **keys), **options) as loop:
        turns, against = defaultdict(list), {}
        for name, own in batches.items():  # One peer at a time, since three BERT-bases would not fit in 24 GB.
            with contender(trainer_loop, folder / "blueprint", own, precision, name == COMPILED, **options) as peer:
                raced = race({OURS: loop, name: peer}, args.rounds, steps, rates.sample)
            if name == COMPILED:  # A new shape may make it compile again, so only its quickest turn counts.
                raced[name] = [max(raced[name], key=lambda turn: per_second([turn]))]
            against[name] = per_second(raced[OURS]) / per_second(raced[name])
            log(f"{against[name]:.2f} times the speed of {name}.")
            for each, taken in raced.items():
                turns[each] += taken
        profiled = loop.take_turn(3 * steps, profiled=True)
        save_seconds = loop.take_turn(0).seconds
    say(f"\n{config.encoder}-{config.size}, {precision}; {pairs} pairs or {batch_tokens:,} tokens a step.")
    padding = {name: padding_share(own[steps:-1]) for name, own in batches.items()}
    show_table(
        [
            (name, round(per_second(own)), f"{padding.get(name, 0):.0%}", format_bytes(own[-1].peak_bytes))
            for name, own in turns.items()
        ],
        ("contender", "tokens/s", "padding", "peak memory"),
    )
    show_profile(profiled)
    ours, peer = turns[OURS], next(iter(batches))
    return [
        *((f"Speed against {name}", f"{ratio:.2f} times") for name, ratio in against.items()),
        *(
            (f"Useful FLOP/s of the {kind}, {rate / 1e9:,.0f} G", f"{per_second(ours, 'flops') / rate:.0%}")
            for kind, rate in rates.by_name().items()
        ),
        ("Time waiting for data", f"{per_second(ours, 'waited'):.2%}"),
        (f"Time lost to checkpoints ({save_seconds:.1f} s each)", f"{save_seconds / config.save_minutes / 60:.2%}"),
        (f"Peak memory against {peer}", f"{ours[-1].peak_bytes / turns[peer][-1].peak_bytes:.2f}"),
    ]


def half_precision(args, device, folder):
    """Whether bf16 pays on this device. On a CPU it can only with AMX or AVX512-BF16."""
    with ExitStack() as stack:
        contenders = {}
        for name in ("fp32", "bf16"):
            words = pretrain_words(args, folder / name, 32_000 if device.type == "cuda" else 2048, precision=name)
            contenders[name] = stack.enter_context(
                contender(polyenc_loop, words, threads=usable_cores(), env=one_device())
            )
        single, half = race(contenders, args.rounds, args.steps or 1).values()
        show_profile(contenders["bf16"].take_turn(1, profiled=True))
    return [("bf16 against fp32", f"{per_second(half) / per_second(single):.2f} times")]


def scaling(args, device, folder):
    import torch

    name = f"Two ranks against one, ZeRO-2, {args.scaling_tokens:,} tokens a step"
    on_gpu = device.type == "cuda"
    if (torch.cuda.device_count() if on_gpu else usable_cores()) < 2:
        return [(name, "needs two devices")]
    keys = {"zero_stage": 2, "micro_batch_tokens": 32_768 if on_gpu else 4096}
    options = {"threads": 1, "env": {FREES_MEMORY: "1"}}
    with ExitStack() as stack:
        contenders = {}
        for ranks in (1, 2):
            words = pretrain_words(args, folder / f"ranks-{ranks}", args.scaling_tokens, nproc=ranks, **keys)
            # On a CPU a whole step takes minutes, and a part of one is warm-up enough.
            loop = contender(polyenc_loop, words, None if on_gpu else 24, ranks=ranks, **options)
            contenders[f"{ranks} rank(s)"] = stack.enter_context(loop)
        one, two = race(contenders, args.scaling_rounds, args.steps or (20 if on_gpu else 1)).values()
    alone, together = per_second(one), per_second(two)
    rows = [(name, f"{together / alone:.2f} times ({together:,.0f} and {alone:,.0f} tokens/s)")]
    if not on_gpu:
        rows.append(("The two ranks' time in exchanges, with waiting", f"{per_second(two, 'exchanging'):.1%}"))
    return rows
