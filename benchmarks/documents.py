"""nDCG@10 on a BEIR folder after `polyenc finetune --steps 0`, which fits the score on held-out training queries.

python -m benchmarks.documents --beir FOLDER --out DIR MODEL...
"""

import argparse
import json
import subprocess
from pathlib import Path

from finetune.evaluation.report import metric_cell
from polyenc_core.console import show_table
from polyenc_core.processes import polyenc_command


def polyenc(*argv):
    return subprocess.run(polyenc_command(list(map(str, argv))), stdout=subprocess.PIPE, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--beir", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="Runs and results are kept here, and not made twice.")
    args = parser.parse_args()
    rows, pool = [], ("--candidates", args.beir / "corpus.jsonl")
    for model in args.models:
        run = args.out / Path(model).name
        if not (kept := args.out / f"{run.name}.json").exists():
            polyenc("finetune", "--train", args.beir, *pool, "--init", model, "--steps", 0, "--out", run)
            kept.write_bytes(polyenc("evaluate", run, "--data", args.beir, *pool, "--json"))
        whole = json.loads(kept.read_bytes())
        parts = whole, whole.get("neural", whole), whole["baselines"]["bm25"]
        rows.append([run.name, *(metric_cell(part, "ndcg@10") for part in parts)])
    show_table(rows, ["nDCG@10", "the model", "its neural part", "BM25"])


if __name__ == "__main__":
    main()
