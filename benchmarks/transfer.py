"""Does pre-training pay, and does conversation beat prose for dialogue? Tested at tiny size, with the real commands.

    python -m benchmarks.transfer --prose FILE... --conversation FILE... --train FILE --test FILE --out DIR

One tokenizer serves three tiny BERTs: one untrained, and two pre-trained on equal tokens. Each is then fine-tuned in
the same two ways. Chit-Chat joins the conversations. An interrupted benchmark resumes where it stopped.
"""

import argparse
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.accuracy import BATCH, CONTEXT_TOKENS, EPOCHS
from polyenc.commands.demo import write_conversations
from polyenc_core.console import show_table
from polyenc_core.processes import own_command, usable_cores
from pretrain.engine.saving.run_folder import RunFolder, read_log
from shards.shard_set import ShardSet

BATCH_TOKENS = 4096
# The defaults expect a well-trained encoder, and freeze its embeddings. The demo's settings are for one that is not.
FINETUNINGS = {
    "defaults": "",
    "all-weights": "--lr 1e-3 --set code_range=1 --set shared_tower=true --set freeze_embeddings=false",
}


def polyenc(*words, flags="", **options):
    # A thread for each run gets more out of the cores than all of them for one run at a time.
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run(own_command([*map(str, words), *flags.split()]), env=env, check=True, **options)


def pretrain(args, name):
    out, steps = args.out / name, args.tokens // BATCH_TOKENS
    # One step at a rate of next to nothing leaves the random weights.
    data, length = (args.out / "prose", "--steps 1 --lr 1e-12") if name == "none" else (out, f"--steps {steps}")
    settings = f"--size tiny --global-batch-tokens {BATCH_TOKENS} --log-steps 100 --set objectives=joint"
    settings += f" --set warmup_steps={steps // 10} --set schedule=linear --set valid_tokens=30000"
    polyenc("pretrain", "--data", data / "shards", "--out", out / "bert", flags=f"{settings} {length}")


def finetune(args, name, way):
    out = args.out / name
    budget = f"--epochs {EPOCHS} --global-batch-size {BATCH} --max-context-tokens {CONTEXT_TOKENS} --log-steps 100"
    files = ("--train", args.train, "--init", out / "bert", "--out", out / way)
    polyenc("finetune", *files, flags=f"{budget} --set valid_epochs=99 {FINETUNINGS[way]}", stdout=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prose", nargs="+", required=True)
    parser.add_argument("--conversation", nargs="*", default=[])
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--tokens", type=int, default=17_000_000, help="Of each pre-training.")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    chats = [args.out / "chit-chat-1.jsonl", args.out / "chit-chat-2.jsonl"]
    write_conversations(*chats)
    corpora, tokenizer = {"prose": args.prose, "conversation": [*chats, *args.conversation]}, args.out / "tokenizer"
    polyenc("tokenizer", *corpora["prose"], *corpora["conversation"], "--out", tokenizer, flags="--vocab-size 8192")
    for name, inputs in corpora.items():
        polyenc("shard", *inputs, "--tokenizer", tokenizer, "--out", args.out / name / "shards", "--max-tokens", 144)
    names = [*corpora, "none"]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(partial(pretrain, args), names))
        runs = [(name, way) for way in FINETUNINGS for name in names]
        list(pool.map(lambda run: finetune(args, *run), runs))
    rows = []
    for name in corpora:
        *_, last = read_log(RunFolder(args.out / name / "bert").validation)
        tokens = ShardSet(str(args.out / name / "shards")).manifest["train"]["tokens"]
        rows.append((name, tokens, f"{last['mlm_loss']:.2f}", f"{last['next_accuracy']:.1%}"))
    show_table(rows, ("corpus", "tokens in an epoch", "held-out MLM loss", "next-prediction accuracy"))
    polyenc("evaluate", *(args.out / name / way for name, way in runs), "--data", args.test)


if __name__ == "__main__":
    main()
