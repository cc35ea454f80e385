"""Training speed against transformers and sentence-transformers, on whatever device is found.

    python -m benchmarks.training --data SHARDS --train FILE

The contenders take turns. Only real tokens count, over whole steps with loading and optimizer, after a warm-up.
"""

import argparse
import platform
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.communication import communication
from benchmarks.finetuning import finetuning
from benchmarks.pretraining import PEERS, half_precision, scaling, speed
from polyenc_core.console import say, show_table
from polyenc_core.processes import usable_cores
from pretrain.config import SIZES
from pretrain.model.encoders import NEW_CONFIGS

# Each prints its details, and returns its rows of the summary.
PARTS = {part.__name__: part for part in (speed, half_precision, scaling, finetuning, communication)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="SHARDS", help="The pairs for pre-training.")
    parser.add_argument("--train", metavar="FILE", help="The task file for fine-tuning.")
    parser.add_argument("--part", choices=PARTS, action="append", help="May be repeated. Default: all.")
    parser.add_argument("--size", choices=SIZES, help="Default: base; for fine-tuning on a CPU, small.")
    parser.add_argument("--encoder", choices=NEW_CONFIGS, default="bert", help="For the parts speed and scaling.")
    parser.add_argument("--zero-stage", type=int, help="For the race with Trainer. Default: polyenc's own.")
    parser.add_argument("--against", choices=PEERS, action="append", help="Trainer's set-up. Default: each.")
    parser.add_argument("--rounds", type=int, default=5, help="Turns of each contender. Default: 5.")
    parser.add_argument("--scaling-rounds", type=int, default=2, help="The same for two ranks against one. Default: 2.")
    parser.add_argument("--steps", type=int, help="Steps in a turn. Default: 1, or 20 on a GPU.")
    parser.add_argument("--pairs", type=int, help="Pairs in a pre-training step. Default: 16, or 200 on a GPU.")
    parser.add_argument("--batch", type=int, help="Examples in a fine-tuning step. Default: 32, or 128 on a GPU.")
    parser.add_argument("--scaling-tokens", type=int, default=32_000, help="Default: the paper's batch.")
    args = parser.parse_args()
    names = args.part or list(PARTS)
    for name in names:
        if not getattr(args, needed := "train" if name == "finetuning" else "data"):
            parser.error(f"the part '{name}' needs --{needed}. Give it, or choose other parts with --part.")
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(usable_cores())
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{usable_cores()} {platform.machine()} cores"
    say(f"On {hardware}, torch {torch.__version__}.")
    rows = []
    for name in names:
        with TemporaryDirectory() as folder:
            rows += PARTS[name](args, device, Path(folder))
    say()
    show_table(rows)


if __name__ == "__main__":
    main()
