"""Does pre-training pay, and does conversation beat prose for dialogue? Tested at tiny size, with the real commands.

    python -m benchmarks.transfer --prose FILE... --conversation FILE... --train FILE --test FILE --out DIR

One tokenizer serves tiny encoders that are pre-trained in several ways, and Chit-Chat joins the conversations. Each
encoder then becomes a poly-encoder. DIR/results keeps a file for each finished run, and the same command does the rest.
"""

import argparse
import json
import os
import statistics
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from finetune.evaluation.report import metric_cell
from polyenc.commands.demo import write_conversations
from polyenc_core.console import say, show_table
from polyenc_core.processes import polyenc_command, usable_cores
from polyenc_core.storage import write_json
from pretrain.engine.saving.run_folder import RunFolder, read_log

VOCABULARY, PAIR_TOKENS, BATCH_TOKENS = 8192, 64, 4096


class Method(NamedTuple):
    label: str
    corpus: str
    pretraining: str
    finetuning: str = ""


METHODS = {
    "dialogue": Method("dialogue", "conversation", "dialogue"),
    "prose": Method("prose", "prose", "prose"),
    # A lightly trained encoder needs these settings, and `finetune` detects only a contrastive one.
    "paper": Method(
        "the paper's objectives",
        "conversation",
        f"--global-batch-tokens {BATCH_TOKENS} --set objectives=joint --set schedule=linear",
        f"--lr 1e-3 --max-context-tokens {2 * PAIR_TOKENS} --set code_range=1 --set shared_tower=true "
        "--set freeze_embeddings=false",
    ),
}
# METHOD:MILLIONS_OF_TOKENS:SEED, the longest first.
RUNS = ["paper:17:0", "dialogue:5:0", "dialogue:5:1", "dialogue:5:2", "prose:5:0", "dialogue:1.2:0", "paper:1.2:0"]


def polyenc(*words, flags=""):
    # A thread for each run gets more out of the cores than all of them for one run at a time.
    env, command = {**os.environ, "OMP_NUM_THREADS": "1"}, polyenc_command([*map(str, words), *flags.split()])
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout


def write_shards(args, corpus_names):
    chats = [args.out / "chit-chat-1.jsonl", args.out / "chit-chat-2.jsonl"]
    write_conversations(*chats)
    corpora, tokenizer = {"prose": args.prose, "conversation": [*chats, *args.conversation]}, args.out / "tokenizer"
    polyenc("tokenizer", *corpora["prose"], *corpora["conversation"], "--out", tokenizer, "--vocab-size", VOCABULARY)
    for name in corpus_names:
        polyenc(
            "shard", *corpora[name], "--tokenizer", tokenizer, "--out", args.out / name, "--max-tokens", PAIR_TOKENS
        )


def result_file(args, run):
    return args.out / "results" / f"{run.replace(':', '-')}.json"


def measure(args, run):
    name, millions, seed = run.split(":")
    method, folder = METHODS[name], args.out / result_file(args, run).stem
    encoder, ranker, steps = folder / "encoder", folder / "poly", int(float(millions) * 1e6) // BATCH_TOKENS
    # Validation waits for the end, so that the clock shows training.
    quiet = f"--log-steps 100 --set valid_steps={steps} --set valid_tokens=20000"
    flags = f"{method.pretraining} --size tiny --steps {steps} --seed {seed} {quiet}"
    polyenc("pretrain", "--data", args.out / method.corpus, "--out", encoder, flags=flags)
    flags = f"--arch poly --set lexical=false --seed {seed} --log-steps 100 {method.finetuning}"
    polyenc("finetune", "--train", args.train, "--init", encoder, "--out", ranker, flags=flags)
    *_, last = read_log(RunFolder(encoder).metrics)
    result = {
        "method": name,
        "seed": int(seed),
        "millions": float(millions),
        "tokens": last["tokens"],
        "seconds": last["hours"] * 3600,
        "held_out": max(line["recall@1"] for line in read_log(RunFolder(ranker).validation)),
        "test": json.loads(polyenc("evaluate", ranker, "--data", args.test, "--json")),
    }
    write_json(result_file(args, run), result)


def plot(recalls, bm25, path):
    """`recalls` has each seed's R@1 in percent, by method and by millions of tokens."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    for name, by_tokens in recalls.items():
        means = [statistics.mean(seeds) for seeds in by_tokens.values()]
        (line,) = axes.plot(list(by_tokens), means, marker="o", label=METHODS[name].label)
        for millions, seeds in by_tokens.items():
            axes.scatter([millions] * len(seeds), seeds, marker="_", color=line.get_color())
    axes.axhline(bm25, color="grey", linestyle="--", label="BM25")
    ticks = sorted({millions for by_tokens in recalls.values() for millions in by_tokens})
    axes.set(xscale="log", xlabel="Pre-training tokens", ylabel="R@1 of 20 after fine-tuning (%)", ylim=(0, None))
    axes.set_xticks(ticks, [f"{millions:g}M" for millions in ticks])
    axes.minorticks_off()
    axes.figure.legend(loc="outside upper center", ncols=4, frameon=False)
    axes.figure.savefig(path, dpi=130)


def report(args):
    results = [json.loads(path.read_bytes()) for path in (args.out / "results").glob("*.json")]
    results.sort(key=lambda result: (result["method"], result["millions"], result["seed"]))
    rows, recalls = [], defaultdict(lambda: defaultdict(list))
    for result in results:
        figures = f"{result['seconds']:.0f}", f"{100 * result['held_out']:.1f}", metric_cell(result["test"], "recall@1")
        rows.append((result["method"], f"{result['tokens']:,}", result["seed"], *figures))
        recalls[result["method"]][result["millions"]].append(100 * result["test"]["recall@1"])
    show_table(rows, ("pre-training", "tokens", "seed", "seconds", "held-out R@1", "test R@1"))
    for name, by_tokens in recalls.items():
        for millions, seeds in by_tokens.items():
            if len(seeds) > 1:
                say(f"{name} at {millions:g}M tokens: {statistics.mean(seeds):.1f}, the mean of {len(seeds)} seeds.")
    bm25, path = 100 * results[0]["test"]["baselines"]["bm25"]["recall@1"], args.out / "transfer.png"
    plot(recalls, bm25, path)
    say(f"BM25 gets {bm25:.1f}. The plot is {path}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prose", nargs="+", required=True)
    parser.add_argument("--conversation", nargs="*", default=[])
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="METHOD:MILLIONS:SEED", help="Default: %(default)s")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    (args.out / "results").mkdir(parents=True, exist_ok=True)
    if waiting := [run for run in args.runs if not result_file(args, run).exists()]:
        write_shards(args, {METHODS[run.partition(":")[0]].corpus for run in waiting})
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(partial(measure, args), waiting))
    report(args)


if __name__ == "__main__":
    main()
