"""Pre-train a grid of encoders with the real commands, to see how the best settings follow a model's width.

    python -m benchmarks.ladder --conversation FILE --out DIR width=64,128,256:lr=2e-3,4e-3,8e-3
    python -m benchmarks.ladder --conversation FILE --out DIR base=defaults:size=small,base:millions=2000:lr=4e-4,8e-4

A grid is KEY=VALUE,VALUE:KEY=VALUE, with a run for each combination. Its keys are those of `polyenc pretrain`, and
`millions` (of tokens), `data` (conversation or prose) and `base` (a row of BASES). Chit-Chat joins the conversations.
With --train each encoder also becomes a poly-encoder without a lexical part. Choose by its held-out rows, and give
--test only for what was chosen. DIR/results keeps a file for each finished run, and the same command does the rest.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from polyenc.commands.demo import write_conversations
from polyenc_core.console import say, show_table
from polyenc_core.processes import polyenc_command, usable_cores
from polyenc_core.storage import write_json
from pretrain.config import SIZES
from pretrain.engine.cluster.placement import count_gpus
from pretrain.engine.saving.run_folder import RunFolder, read_log

# What a run starts from. `plain` is spelt out, so that its results do not move with the defaults that they decide.
_PLAIN = {
    "encoder": "modernbert", "objectives": "contrastive", "optimizer": "adam", "lr": 2e-3, "schedule": "wsd",
    "dropout": 0, "clip_norm": 1, "epsilon": 1e-5, "weight_decay": 0, "mask_share": 0.15, "global_batch_tokens": 4096,
}  # fmt: skip
BASES = {
    "plain": lambda width: _PLAIN | {"embedding_std": round(0.1 * math.sqrt(128 / width), 3)},
    "defaults": lambda width: {},
}
_UNLESS_GIVEN = {"base": "plain", "data": "conversation", "millions": "1.2", "seed": "0"}


def polyenc(*words):
    # A thread for each run gets more out of the cores than all of them for one run at a time.
    env, command = {**os.environ, "OMP_NUM_THREADS": "1"}, polyenc_command(list(map(str, words)))
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout


def runs_of(grid):
    choices = {key: values.split(",") for key, values in (part.split("=") for part in grid.split(":"))}
    return [_UNLESS_GIVEN | dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def name_of(run):
    return ",".join(f"{key}={value}" for key, value in sorted(run.items()) if _UNLESS_GIVEN.get(key) != value)


def write_shards(args, names):
    chats = [args.out / "chit-chat-1.jsonl", args.out / "chit-chat-2.jsonl"]
    write_conversations(*chats)
    corpora, tokenizer = {"prose": args.prose, "conversation": [*chats, *args.conversation]}, args.out / "tokenizer"
    polyenc("tokenizer", *args.prose, *corpora["conversation"], "--out", tokenizer, "--vocab-size", args.vocab_size)
    for name in names:
        polyenc(
            "shard", *corpora[name], "--tokenizer", tokenizer, "--out", args.out / name, "--max-tokens", args.max_tokens
        )


def pretrain(args, run, encoder):
    keys = {key: value for key, value in run.items() if key not in ("base", "data", "millions")}
    width = int(keys.get("width") or SIZES[keys.setdefault("size", "tiny")][1])
    keys = BASES[run["base"]](width) | {"size": "tiny"} | keys
    shards = args.out / run["data"]
    epochs = float(run["millions"]) * 1e6 / json.loads((shards / "manifest.json").read_bytes())["train"]["tokens"]
    # Validation waits for the end, so that the clock shows training. --valid masks alike whatever a run trains on.
    keys |= {"epochs": epochs, "log_steps": 20, "valid_steps": 10**9, "valid_tokens": 40_000, "keep_checkpoints": 1}
    flags = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    polyenc("pretrain", "--data", shards, "--valid", shards, "--out", encoder, *flags)
    (*_, last), (*_, held_out) = read_log(RunFolder(encoder).metrics), read_log(RunFolder(encoder).validation)
    losses = {key: held_out[key] for key in ("loss", "mlm_loss", "contrastive_loss") if key in held_out}
    settings = RunFolder(encoder).description()["settings"]
    layers = json.loads((RunFolder(encoder).model_config / "config.json").read_bytes())["num_hidden_layers"]
    return {
        "run": run,
        "width": width,
        "lr": settings["lr"],
        "optimizer": settings["optimizer"],
        "tokens": last["tokens"],
        "flops": 6 * last["tokens"] * (12 * layers * width + settings["mask_share"] * args.vocab_size) * width,
        "seconds": last["hours"] * 3600,
    } | losses


def measure(args, run):
    folder, path = args.out / "runs" / name_of(run), args.out / "results" / f"{name_of(run)}.json"
    encoder, ranker = folder / "encoder", folder / "poly"
    result = json.loads(path.read_bytes()) if path.exists() else pretrain(args, run, encoder)
    write_json(path, result)
    if args.train and "ranker" not in result:
        flags = "--arch", "poly", "--set", "lexical=false", "--seed", run["seed"], "--log-steps", 100
        polyenc("finetune", "--train", args.train, "--init", encoder, "--out", ranker, *flags)
        result["ranker"] = max(read_log(RunFolder(ranker).validation), key=lambda line: line["recall@1"])
        write_json(path, result)
    if args.test and "test" not in result:
        result["test"] = json.loads(polyenc("evaluate", ranker, "--data", args.test, "--json"))
        write_json(path, result)
    return result


def best_rate(losses):
    """The lowest point of a parabola in the rate's logarithm, through the best rate and its two neighbours."""
    rates = sorted(losses)
    best = rates.index(min(losses, key=losses.get))
    if not 0 < best < len(rates) - 1:
        return f"{rates[best]:.2g}, at the edge of those tried"
    near = rates[best - 1 : best + 2]
    a, b, _ = np.polyfit(np.log(near), [losses[rate] for rate in near], 2)
    return f"{math.exp(-b / (2 * a)):.2g}"


def report(results):
    rows, sweeps = [], defaultdict(dict)
    for result in results:
        losses = (f"{result[key]:.3f}" if key in result else "" for key in ("loss", "mlm_loss", "contrastive_loss"))
        recalls = (f"{100 * result[key]['recall@1']:.1f}" if key in result else "" for key in ("ranker", "test"))
        rows.append((name_of(result["run"]), f"{result['seconds']:.0f}", *losses, *recalls))
        others = {key: value for key, value in result["run"].items() if key != "lr"}
        sweeps[name_of(others)][result["lr"]] = result["loss"]
    show_table(rows, ("run", "seconds", "held-out loss", "MLM", "contrastive", "held-out R@1", "test R@1"))
    for name, losses in sweeps.items():
        if len(losses) > 2:
            say(f"{name}: the best learning rate is {best_rate(losses)}.")


def plot(results, path):
    """For each width and optimizer, the lowest held-out loss at each length, against the arithmetic that it took."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    curves = defaultdict(dict)
    for result in sorted(results, key=lambda result: -result["loss"]):
        curves[result["width"], result["optimizer"]][float(result["run"]["millions"])] = result
    axes, widths = Figure(figsize=(6.4, 3.8), layout="constrained").subplots(), sorted({width for width, _ in curves})
    for (width, optimizer), by_length in sorted(curves.items()):
        points = [(result["flops"] / 1e12, result["loss"]) for _, result in sorted(by_length.items())]
        style = {"color": f"C{widths.index(width)}", "linestyle": "-" if optimizer == "muon" else ":"}
        axes.plot(
            *zip(*points, strict=True),
            marker="o" if optimizer == "muon" else "x",
            label=f"width {width}, {optimizer}",
            **style,
        )
    axes.set(xscale="log", xlabel="Training TFLOP", ylabel="Held-out loss: MLM + contrastive")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize="small")
    axes.figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grids", nargs="+", metavar="GRID")
    parser.add_argument("--conversation", action="append", default=[], metavar="FILE")
    parser.add_argument("--prose", action="append", default=[], metavar="FILE")
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--train", help="A task file to fine-tune on.")
    parser.add_argument("--test", help="With --train: a task file to evaluate on.")
    parser.add_argument("--jobs", type=int, default=1 if count_gpus() else usable_cores(), help="Runs at a time.")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    (args.out / "results").mkdir(parents=True, exist_ok=True)
    runs = list({name_of(run): run for grid in args.grids for run in runs_of(grid)}.values())
    if missing := {run["data"] for run in runs if not (args.out / run["data"] / "manifest.json").exists()}:
        write_shards(args, missing)
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(partial(measure, args), runs))
    report(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
