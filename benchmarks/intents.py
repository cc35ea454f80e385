"""Few-shot intents: `polyenc finetune` with no settings, against the untrained encoder and SetFit.

    python -m benchmarks.intents --train FILE... --test FILE... --out DIR untrained polyenc:0 setfit:0

A contender is NAME:SEED. Each trains in a process of its own on one thread, and is timed by its CPU time, from the
start of Python to the trained model. DIR keeps a file for each finished contender, and the same command does the rest.
"""

import argparse
import csv
import json
import os
import resource
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.matrix_library import give_peers_our_matrix_library
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from polyenc_core.console import show_table
from polyenc_core.processes import polyenc_command
from polyenc_core.storage import write_json
from shards.text.files.splits import TEST

CONFIDENCE = 0.9


def timed(command):
    """Its output, and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    out = subprocess.run(list(map(str, command)), env=env, check=True, stdout=subprocess.PIPE).stdout
    return out, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def join_tables(paths, out):
    rows = [row for path in paths for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines(True))]
    with out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def evaluated(args, model):
    command = [
        "evaluate",
        str(model),
        "--data",
        str(args.out / "test.csv"),
        "--candidates",
        str(args.out / "train.csv"),
    ]
    figures = json.loads(timed(polyenc_command([*command, "--json"]))[0])
    confident = (row for row in figures["confidence_thresholds"] if row["min_confidence"] == CONFIDENCE)
    return {"accuracy": figures["recall@1"], **(next(confident, {}) if figures["calibration_rows"] else {})}


def untrained(args, _):
    return evaluated(args, args.init)


def polyenc(args, seed):
    run = args.out / f"run-{seed}"
    flags = ["--train", args.out / "train.csv", "--init", args.init, "--out", run, "--seed", seed, "--overwrite"]
    _, seconds = timed(polyenc_command(["finetune", *map(str, flags)]))
    return {**evaluated(args, run), "seconds": seconds}


def setfit(args, seed):
    settings = args.out, args.init, seed, args.setfit_steps, args.setfit_lr
    code = f"from benchmarks.intents import train_setfit; train_setfit(*{list(map(str, settings))})"
    return json.loads(timed([sys.executable, "-c", code])[0].splitlines()[-1])


def train_setfit(folder, init, seed, steps, lr):
    """Out-of-scope training questions are one more class. As for polyenc, the accuracy counts only the answers."""
    import time

    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments
    from sklearn.linear_model import LogisticRegressionCV

    def columns(name):
        examples = read_examples(f"{folder}/{name}.csv", TaskOptions(), TEST)
        examples = [row for row in examples if row.responses or name == "train"]
        return {
            "text": [row.context[0] for row in examples],
            "label": [row.responses[0] if row.responses else "" for row in examples],
        }

    give_peers_our_matrix_library()
    # With num_iterations, half of the pairs are positives, and they are drawn without listing all of them first.
    settings = {"max_steps": int(steps), "body_learning_rate": float(lr), "seed": int(seed), "num_iterations": 20}
    arguments = TrainingArguments(f"{folder}/setfit", save_strategy="no", report_to="none", **settings)
    model = SetFitModel.from_pretrained(init)
    # On unit vectors, its default classifier is regularised too strongly for many answers.
    model.model_head = LogisticRegressionCV(Cs=[1, 10, 100, 1000], cv=3, scoring="neg_log_loss", max_iter=1000)
    trainer = Trainer(model, arguments, Dataset.from_dict(columns("train")))
    trainer.train()
    seconds, test = time.process_time(), columns("test")
    labels, chances = model.model_head.classes_, model.predict_proba(test["text"], as_numpy=True)
    hits = labels[(chances * (labels != "")).argmax(1)] == test["label"]
    print("\n" + json.dumps({"accuracy": statistics.mean(map(float, hits)), "seconds": seconds}))


CONTENDERS = {contender.__name__: contender for contender in (untrained, polyenc, setfit)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="+", metavar="NAME:SEED", help=f"NAME is one of {', '.join(CONTENDERS)}.")
    parser.add_argument("--train", type=Path, nargs="+", required=True, help="CSV files with the same header.")
    parser.add_argument("--test", type=Path, nargs="+", required=True)
    parser.add_argument("--init", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--setfit-steps", type=int, default=-1, help="Of 16 pairs each. Default: a full epoch.")
    parser.add_argument("--setfit-lr", type=float, default=5e-5)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    join_tables(args.train, args.out / "train.csv")
    join_tables(args.test, args.out / "test.csv")
    results = defaultdict(list)
    for contender in args.contenders:
        name, _, seed = contender.partition(":")
        path = args.out / f"{name}-{seed or 0}.json"
        if not path.exists():
            write_json(path, CONTENDERS[name](args, seed or 0))
        results[name].append(json.loads(path.read_bytes()))

    def cell(runs, key, scale, digits):
        values = [scale * result[key] for result in runs if key in result]
        each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" if len(values) > 1 else ""
        return f"{statistics.mean(values):.{digits}f}{each}" if values else ""

    keys = (("accuracy", 100, 1), ("seconds", 1, 0), ("precision", 100, 1), ("coverage", 100, 1))
    rows = ([name, *(cell(runs, *key) for key in keys)] for name, runs in results.items())
    show_table(rows, ("", "accuracy", "CPU seconds", f"right above {CONFIDENCE}", "coverage"))


if __name__ == "__main__":
    main()
