"""What pre-training asks of a GPU, counted on the null one. These are counts, not times.

.venv/cuda/bin/python -m benchmarks.launches --data SHARDS
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["POLYENC_TEST_GPU"] = "null"

from polyenc_core.console import say, show_table
from tests.cuda.null_gpu import count
from tests.cuda.runs import layer_launches, on_null_gpu, watched

# The recipe and its flags, the ranks, and each card's GiB.
STEPS = [
    ("dialogue --global-batch-tokens 65536", 1, 80),
    ("dialogue --global-batch-tokens 65536", 1, 40),
    ("dialogue --global-batch-tokens 65536", 1, 24),
    ("reddit --global-batch-tokens 64000", 1, 80),
    ("reddit --global-batch-tokens 128000", 2, 80),
    ("reddit --global-batch-tokens 128000 --zero-stage 2", 2, 80),
]
# The last has no flash attention.
CARDS = {"H100, bf16": (90, "bf16"), "T4, fp16": (75, "fp16")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, metavar="SHARDS", help="Conversations.")
    data, rows = parser.parse_args().data, []
    for words, ranks, gib in STEPS:
        with TemporaryDirectory() as folder:
            command = ["pretrain", *words.split(), "--size", "base", "--data", data, "--steps", 5]
            run = on_null_gpu(watched, [*command, "--out", Path(folder)], ranks=ranks, gib=gib)[0]
        step = max(run.steps, key=len)
        counts = (count(kind, step) for kind in ("launch", "sync", "nccl"))
        rows.append((words, ranks, gib, run.micro_batch_tokens, *counts))
    show_table(rows, ("base size", "ranks", "GiB", "micro-batch", "launches", "host syncs", "collectives"))
    by_card = [on_null_gpu(layer_launches, precision, sm=sm)[0] for sm, precision in CARDS.values()]
    say()
    show_table([(name, *(each[name] for each in by_card)) for name in by_card[0]], ("a layer's launches", *CARDS))


if __name__ == "__main__":
    main()
