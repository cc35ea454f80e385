"""The bytes that a step communicates at each ZeRO stage, and what they imply for larger clusters."""

import itertools
import math
from collections import Counter

import numpy as np

from benchmarks.contenders import contender
from polyenc_core.console import say, show_table
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream

# Stage 0 runs only in fp32.
LAYOUTS = [(0, "fp32"), (1, "bf16"), (2, "bf16"), (3, "bf16")]
# The estimate's assumptions. None of them has been measured.
PARAMETERS = 110e6
TOKENS_PER_SECOND = 725_000
MICRO_BATCH_TOKENS = 65_536
LEAST_SECONDS_A_PASS = 0.02
GPUS_PER_NODE = 8
NODE_BYTES_PER_SECOND = 300e9
NETWORK_BYTES_PER_SECOND = 50e9


def _count_bytes(gate, data, out):
    """For each layout and 1 or 2 passes: the bytes for each parameter that collectives carry, and that sockets do."""
    import psutil
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from polyenc.cli import main
    from pretrain.engine.zero.engine import Engine
    from pretrain.task import PretrainTask, _filler

    carried, results, accumulate, step = Counter(), {}, PretrainTask.accumulate, Engine.step

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            if function.namespace == "c10d":
                sizes = (sum(t.nbytes for t in tree_leaves(part) if torch.is_tensor(t)) for part in arguments)
                # On a ring, an all-reduce is a reduce-scatter and then an all-gather.
                carried["ring"] += max(sizes) * (2 if "allreduce" in str(function) else 1)
            return function(*arguments, **(options or {}))

    def counted(function, *arguments):
        before = psutil.Process().io_counters().write_chars
        with Counting():
            result = function(*arguments)
        carried["sockets"] += psutil.Process().io_counters().write_chars - before
        return result

    def in_passes(task, engine, *_):
        passes = 2 if engine.step_number == 4 else 1
        share = _filler([8] * passes, 0.15)
        carried.clear()
        carried["parameters"] = task.shape.parameters
        return counted(accumulate, task, engine, share, np.tile(task.count(share, 8), (2, 1)))

    def noted(engine, rate):
        outcome = counted(step, engine, rate)
        if engine.step_number > 2:  # Stage 3 spends its first steps on learning the order of the modules.
            key = engine.zero.stage, engine.step_number - 2
            results[key] = carried["ring"] / carried["parameters"], carried["sockets"] / carried["parameters"]
        return outcome

    PretrainTask.accumulate, Engine.step = in_passes, noted
    for stage, precision in LAYOUTS:
        words = f"--encoder bert --size tiny --steps 4 --zero-stage {stage} --precision {precision}"
        words += " --set valid_tokens=1"
        if main(["pretrain", "--data", data, "--out", f"{out}/{stage}", *words.split(), "--loader-workers", "0"]):
            return
    gate.pipe.send(results)


def fullest_share(shards, ranks, batch):
    """The tokens of the rank that the others wait for, over the mean: pairs are whole, and false labels vary."""
    stream = PairStream([shards], batch, seed=0)
    steps = range(max(10, 3_000_000 // batch))
    tokens = [[len(stream.batch(step, rank, ranks, masks=False).tokens) for rank in range(ranks)] for step in steps]
    return np.max(tokens, 1).mean() / np.mean(tokens)


def efficiency(ring_bytes, gpus, batch, fullest):
    """`ring_bytes` are a parameter's with one pass and with two. Nothing overlaps, which errs on the low side."""
    share = batch / gpus
    passes, compute = math.ceil(share / MICRO_BATCH_TOKENS), share / TOKENS_PER_SECOND
    sent = PARAMETERS * (ring_bytes[0] + (passes - 1) * (ring_bytes[1] - ring_bytes[0])) * (gpus - 1) / gpus
    rate = NODE_BYTES_PER_SECOND if gpus <= GPUS_PER_NODE else NETWORK_BYTES_PER_SECOND
    return compute / (max(compute * fullest, passes * LEAST_SECONDS_A_PASS) + sent / rate)


def communication(args, _, folder):
    cpu = {"CUDA_VISIBLE_DEVICES": ""}
    with contender(_count_bytes, args.data, folder, threads=1, ranks=2, env=cpu) as ranks:
        measured = ranks.receive()[0]
    ring = {stage: [measured[stage, passes][0] for passes in (1, 2)] for stage, _ in LAYOUTS}
    say("\nBytes for each parameter in a step, measured on a tiny BERT and 2 CPU ranks.")
    say("'ring' counts the collectives' tensors, all-reduces twice; a rank of N sends (N - 1) / N of that.")
    show_table(
        [
            (f"ZeRO-{stage}, {precision}", *(f"{measured[stage, passes][k]:.2f}" for k in (0, 1) for passes in (1, 2)))
            for stage, precision in LAYOUTS
        ],
        ("layout", "ring, 1 pass", "ring, 2 passes", "a rank's sockets, 1 pass", "sockets, 2 passes"),
    )
    say(
        f"\nESTIMATE of BERT-base's efficiency. It assumes {TOKENS_PER_SECOND:,} tokens/s on a GPU, at least "
        f"{LEAST_SECONDS_A_PASS * 1000:.0f} ms a pass, {NODE_BYTES_PER_SECOND / 1e9:.0f} GB/s in a node of "
        f"{GPUS_PER_NODE}, {NETWORK_BYTES_PER_SECOND / 1e9:.0f} GB/s between nodes, and no overlap."
    )
    shards, rows = ShardSet(args.data), []
    for batch, gpus in itertools.product((32_000, 1_024_000), (2, 8, 32, 256)):
        fullest = fullest_share(shards, gpus, batch)
        estimates = (f"{efficiency(ring[stage], gpus, batch, fullest):.0%}" for stage in ring)
        rows.append((batch, gpus, f"{fullest - 1:+.1%}", *estimates))
    show_table(rows, ("batch tokens", "GPUs", "fullest rank, measured", *(f"ZeRO-{stage}" for stage in ring)))
    return []
