"""What a pre-training step asks of a GPU, counted on the simulated one. These are counts, not times.

python -m benchmarks.launches --data SHARDS
"""

import argparse
import os
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from polyenc_core.console import say, show_table
from tests.gpu import counters
from tests.processes import on_ranks

# Ten steps hold one that writes metrics, as by default.
WARM_UP_STEPS, STEPS = 2, 10
# The counts do not depend on a step's tokens, except that the loss takes more logits in more chunks.
TOKENS, REAL_TOKENS = 256, 32_000
COMPILED_BATCHES = 50


def count_steps(data, out, size, stage):
    """The means of a step, in bf16 and not compiled."""
    from polyenc.cli import main
    from pretrain.engine.monitor import Monitor
    from pretrain.model import vocabulary_loss

    record, totals = Monitor.record, []

    def counted(monitor, *arguments):
        record(monitor, *arguments)
        totals.append(Counter(counters.totals()))

    vocabulary_loss._CHUNK_LOGITS["cuda"] //= REAL_TOKENS // TOKENS
    words = (
        f"--size {size} --zero-stage {stage} --steps {WARM_UP_STEPS + STEPS} --global-batch-tokens {TOKENS} "
        "--precision bf16 --loader-workers 0 --set objectives=joint --set compile=false --set valid_tokens=1 "
        f"--set micro_batch_tokens={REAL_TOKENS} --nproc {os.environ.get('WORLD_SIZE', 1)}"
    )
    with mock.patch.object(Monitor, "record", counted):
        assert main(["pretrain", "--data", data, "--out", str(out), *words.split()]) == 0
    return {name: (totals[-1][name] - totals[WARM_UP_STEPS - 1][name]) / STEPS for name in totals[-1]}


def count_graphs(data):
    """Graphs after the start-up check, and after real batches of many sizes.

    The compiler does not run under the simulation, so this compiles for the CPU, with the simulated flash attention.
    """
    import torch
    from torch._dynamo.utils import counters as compiler_counters
    from transformers import BertConfig, BertForPreTraining

    from pretrain.model import layers
    from pretrain.model.compiling import compile_problem
    from pretrain.pretraining_model import PretrainingInputs, PretrainingModel
    from shards.shard_set import ShardSet
    from shards.stream.batches import PairStream
    from tests.gpu import flash

    flash.install()
    layers.flash_problem = lambda *_: None
    shards, cpu = ShardSet(data), torch.device("cpu")
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 3}
    model = PretrainingModel(BertForPreTraining(BertConfig(vocab_size=shards.tokenizer.size, **sizes)))
    assert compile_problem(model.bert.encoder.layer[0], cpu, torch.bfloat16, 1000) is None
    graphs = [compiler_counters["stats"]["unique_graphs"]]
    for layer in model.to(torch.bfloat16).bert.encoder.layer:
        layer.is_compiled = True
    for step in range(COMPILED_BATCHES):
        batch = PairStream([shards], shards.max_tokens * (2 + step % 5), seed=0).batch(step)
        with torch.set_grad_enabled(step % 10 > 0):  # As in the first pass of gradient caching.
            next_logits = model(PretrainingInputs.of(batch, ["mlm", "next"], cpu))["next"]
        if next_logits.requires_grad:
            next_logits.sum().backward()
    return [*graphs, compiler_counters["stats"]["unique_graphs"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, metavar="SHARDS", help=f"Pairs of at most {TOKENS} tokens.")
    data, rows = parser.parse_args().data, []
    with TemporaryDirectory() as folder:
        for size, ranks in (("base", 1), ("tiny", 2)):
            for stage in (1, 2):
                out = Path(folder) / f"{size}-{stage}"
                step = on_ranks(ranks, count_steps, data, out, size, stage, gpu=True, seconds=3600)[0]
                figures = (f"{step[name]:.1f}" for name in ("kernels", "syncs", "blocking_gloo"))
                rows.append((f"BERT-{size}", ranks, f"ZeRO-{stage}", *figures))
    show_table(rows, ("model", "ranks", "layout", "kernel launches", "waits for the GPU", "blocking host collectives"))
    checked, trained = on_ranks(1, count_graphs, data, seconds=3600)[0]
    say(f"\nCompiled graphs: {checked} after the start-up check, and {trained} after {COMPILED_BATCHES} batches.")


if __name__ == "__main__":
    main()
