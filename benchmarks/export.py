"""What ONNX and int8 gain in speed, and what they cost in accuracy, on one fine-tuned model."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.search.ranker import Ranker
from polyenc_core.console import format_bytes, show_table

FORMATS = ("onnx", "onnx-int8")
TURNS, BATCH, ALONE = 5, 1024, 200


def polyenc(*argv):
    command = [sys.executable, "-m", "polyenc", *map(str, argv)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def one_by_one(ranker, contexts, index):
    for context in contexts:
        ranker.rank(context, index, 1)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".safetensors", ".onnx"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A fine-tuning run.")
    parser.add_argument("--data", required=True, help="A task file to test on.")
    parser.add_argument("--candidates", required=True, help="The task file that the run was trained on.")
    parser.add_argument("--exports", type=Path, help="Keep the exports here, and use those that are there.")
    args = parser.parse_args()
    contexts = [list(example.context) for example in read_examples(args.data, TaskOptions())]
    contexts = [contexts[row] for row in np.random.default_rng(0).permutation(len(contexts))]
    answers = sorted({example.responses[0] for example in read_examples(args.candidates, TaskOptions())})
    with tempfile.TemporaryDirectory() as scratch:
        models = {"PyTorch": args.run / "model"} | {name: (args.exports or Path(scratch)) / name for name in FORMATS}
        for name in FORMATS:
            polyenc("export", args.run, "--to", name, "--out", models[name])
        lines = polyenc("evaluate", *models.values(), "--data", args.data, "--candidates", args.candidates, "--json")
        recalls = dict(zip(models, (json.loads(line)["recall@1"] for line in lines.splitlines()), strict=True))
        rankers = {name: Ranker.load(folder, "cpu") for name, folder in models.items()}
        sizes = {name: size_of(folder) for name, folder in models.items()}
    indexes = {name: ranker.index(answers) for name, ranker in rankers.items()}
    batched, alone = ({name: [] for name in models} for _ in range(2))
    for _ in range(TURNS):
        for name, ranker in rankers.items():
            batched[name].append(seconds(ranker.rank, contexts[:BATCH], indexes[name], 1))
            alone[name].append(seconds(one_by_one, ranker, contexts[:ALONE], indexes[name]))
    rows = [
        (
            name,
            f"{recalls[name]:.2%}",
            f"{len(contexts[:BATCH]) / statistics.median(batched[name]):,.0f}",
            f"{1000 * statistics.median(alone[name]) / len(contexts[:ALONE]):.2f}",
            format_bytes(sizes[name]),
        )
        for name in models
    ]
    show_table(rows, ("", "recall@1", "contexts a second, in a batch", "ms for one alone", "weights"))


if __name__ == "__main__":
    main()
