"""Loading, resuming and building shard sets, each beside its reference in the same run.

The first three parts use the real conversations of chitchat-dataset, on one core, and count CPU time without imports.
`stages` and `trillion` take long, and run only when named.
"""

import argparse
import contextlib
import http.server
import io
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import psutil

from benchmarks.generated_reddit import write_months
from polyenc_core.console import log, show_table
from polyenc_core.processes import polyenc_command
from shards.build import merge
from shards.build.packing import BLOCK_TOKENS
from shards.build.plan import Input, Plan
from shards.build.stages import STAGES, Build
from shards.build.workspace import Workspace
from shards.config import ShardConfig
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from shards.text.options import clean_text
from shards.text.read_stats import ReadStats
from shards.tokenizer import TextTokenizer

BATCH_TOKENS = 65_536
MONTHS = 20


def cpu_seconds(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def row(name, value, target=""):
    return name, f"{value:,.2f}", target


class Corpus:
    def __init__(self, folder, megabytes, repeats):
        import chitchat_dataset

        self.folder, self.megabytes, self.repeats = folder, megabytes, repeats
        talks = chitchat_dataset.Dataset().values()
        turns = ([clean_text(" ".join(m["text"] for m in turn)) for turn in talk["messages"]] for talk in talks)
        self.talks = [talk for talk in turns if len(talk) > 1]

    def write(self, name, rows):
        (path := self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def build(self, path, name, **keys):
        with contextlib.redirect_stderr(io.StringIO()):
            Build([str(path)], self.folder / name, ShardConfig.build({"workers": 1, **keys}), overwrite=True).run()
        return self.folder / name

    @cached_property
    def shards(self):
        return self.build(self.write("talks.jsonl", ({"turns": talk} for talk in self.talks)), "talks")

    @cached_property
    def months(self):
        words = [word for talk in self.talks for text in talk for word in text.split()]
        return write_months(self.folder, MONTHS, self.megabytes * 1e6 / MONTHS, words)

    def stream(self):
        return PairStream([ShardSet(str(self.shards))], BATCH_TOKENS, seed=0)

    def median(self, function):
        return statistics.median(function() for _ in range(self.repeats))


def stock_loader(corpus, tokens):
    """A sample for each pair, already tokenized and with its false label drawn. Neither is timed."""
    import webdataset
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    stream, path, keys = corpus.stream(), str(corpus.folder / "pairs.tar"), itertools.count()
    with webdataset.TarWriter(path) as writer:
        for step in range(tokens // BATCH_TOKENS):
            batch = stream.batch(step, masks=False)
            for ids in np.split(batch.tokens, batch.lengths.cumsum()[:-1]):
                writer.write({"__key__": str(next(keys)), "npy": ids.astype(np.uint16)})
    collate = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(corpus.shards / "tokenizer"))
    samples = webdataset.WebDataset(path, shardshuffle=False).shuffle(1000).decode()
    return samples.batched(256, collation_fn=lambda rows: collate([{"input_ids": row["npy"].tolist()} for row in rows]))


def loading(corpus):
    def ours(rank=0, ranks=1):
        stream = corpus.stream()
        seconds, tokens = cpu_seconds(lambda: sum(len(stream.batch(step, rank, ranks).tokens) for step in range(300)))
        return tokens / seconds / 1e6

    def stock():
        seconds, tokens = cpu_seconds(lambda: sum(int(batch["attention_mask"].sum()) for batch in loader))
        return tokens / seconds / 1e6

    loader = stock_loader(corpus, 1_000_000)
    speed, stock_speed = corpus.median(ours), corpus.median(stock)
    yield row("loading with masks and false labels, M tokens/s", speed, ">= 2")
    yield row("  as one rank of 32", corpus.median(lambda: ours(5, 32)), ">= 2")
    yield row("  stock webdataset and MLM collator", stock_speed)
    yield row("  ours / stock", speed / stock_speed, ">= 10")


def resuming(corpus):
    """From opening the set to the first batch."""
    corpus.stream().batch(0)
    early, late = (
        corpus.median(lambda step=step: cpu_seconds(lambda: corpus.stream().batch(step))[0]) for step in (10, 10**6)
    )
    yield row("resuming at step 10, ms", 1000 * early)
    yield row("  at step 1,000,000", 1000 * late)
    yield row("  late / early", late / early, "<= 2")


def building(corpus):
    from tokenizers import Tokenizer

    from shards.build.bucket import _words_of

    def ours(path):
        _words_of.cache_clear()
        return cpu_seconds(lambda: corpus.build(path, "rebuilt", tokenizer=str(corpus.shards)))[0]

    def alone():
        tokenizer = Tokenizer.from_file(str(corpus.shards / "tokenizer" / "tokenizer.json"))
        batches = (texts[start : start + 4096] for start in range(0, len(texts), 4096))
        return cpu_seconds(lambda: sum(len(tokenizer.encode_batch(batch)) for batch in batches))[0]

    texts = [text for talk in corpus.talks for text in talk]
    prose = corpus.write("prose.jsonl", ({"text": "\n".join(talk)} for talk in corpus.talks))
    megabytes, reference = sum(len(text.encode()) for text in texts) / 1e6, corpus.median(alone)
    yield row("encode_batch alone, MB of text/s", megabytes / reference)
    for name, path in (("conversations", corpus.folder / "talks.jsonl"), ("prose", prose)):
        yield row(
            f"  building {name}: its speed / that", reference / corpus.median(lambda path=path: ours(path)), ">= 0.5"
        )


def whole_command(inputs, out, *flags):
    """Wall seconds, CPU seconds, and the peak MB of all its processes together."""
    before, start, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    environment = {key: value for key, value in os.environ.items() if key != "TOKENIZERS_PARALLELISM"}
    command = polyenc_command(["shard", *map(str, inputs), "--out", str(out), *flags])
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start, sum(after[:2]) - sum(before[:2]), peak / 1e6


def scaling(corpus):
    """`polyenc shard` as a user runs it: on all cores, and training its tokenizer."""
    months = corpus.months
    small, large = (whole_command(months[:count], corpus.folder / f"{count}") for count in (MONTHS // 10, MONTHS))
    measures = (("wall seconds", "<= 12"), ("CPU seconds", "<= 12"), ("peak MB", "<= 1.5"))
    for (name, target), few, many in zip(measures, small, large, strict=True):
        yield row(f"{corpus.megabytes / 10:g} MB of Reddit, {name}", few)
        yield row(f"  {corpus.megabytes:g} MB", many)
        yield row("  large / small", many / few, target)
    built = ShardSet(str(corpus.folder / f"{MONTHS}"))
    size = sum(shard.bytes for split in built.splits.values() for shard in split.shards)
    yield row("bytes for each token of a pair", size / sum(s.tokens.sum() for s in built.splits.values()), "<= 3")
    yield row("  for each token of the text", size / built.manifest["counts"]["text_tokens"], "<= 3")


def megabytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def stages(corpus):
    """One build of generated Reddit, a command for each stage, on all cores."""
    months, home = corpus.months, corpus.folder / "staged"
    yield row(f"{corpus.megabytes:g} MB of Reddit, MB compressed", sum(path.stat().st_size for path in months) / 1e6)
    for stage in STAGES:
        log(f"Stage {stage}.")
        before = megabytes_in(home)
        _, seconds, peak = whole_command(months, home / "set", "--stage", stage)
        yield row(f"{stage}, CPU seconds", seconds)
        yield row("  peak MB of memory", peak)
        # Until the merge ends, the intermediate files lie beside the tars.
        yield row("  peak MB on disk", megabytes_in(home) + before * (stage == "merge"))
    built = ShardSet(str(home / "set"))
    yield row("shards, MB", megabytes_in(home))
    yield row("  M tokens of text", built.manifest["counts"]["text_tokens"] / 1e6)
    yield row("  M tokens of pairs", built.manifest["train"]["tokens"] / 1e6)
    yield row("  blocks", sum(shard.block_count for shard in built.shards))


def peak_megabytes():
    """Unlike `ru_maxrss`, it does not start from the parent's."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def merge_without_tars(out, tokenizer):
    """The real merge of a trillion tokens, each stored once. Copying them into tars is left out, and not timed."""
    plan, stats = Plan([Input("RC.zst", "reddit", 10**12, 10**13, source="reddit")], {}), ReadStats().to_json()
    sizes = {"tokens.npy": 2 * BLOCK_TOKENS, "lengths.npy": 2000, "parents.npy": 4000, "pairs.npy": 10_000}
    members = {name: [10**8, size, 2**31] for name, size in sizes.items()}
    blocks = [{"split": "train", "pairs": 300, "tokens": BLOCK_TOKENS, "members": members}]
    blocks *= 1 + 10**12 // BLOCK_TOKENS // len(plan.buckets)
    report, copying = json.dumps({"tally": stats, "counts": {}, "lengths": [0] * 257, "blocks": blocks}), []
    workspace = Workspace(out.with_name("work"), plan, ShardConfig.build({"workers": 1}))
    workspace.save_tokenizer(TextTokenizer.read(tokenizer))

    def write_report(_, piece):
        path, size = piece[0], sum(sizes.values()) + 4096
        rows = [[number * size, size, 300, BLOCK_TOKENS, 2**31] for number in range(len(piece[1]))]
        shard = {"name": path.name, "bytes": len(rows) * size, "sha256": path.stem[-6:].zfill(64), "blocks": rows}
        (workspace.built / f"{path.name}.json").write_text(json.dumps(shard))

    with (
        mock.patch.multiple(Workspace, part_report=lambda *_: stats, bucket_report=lambda *_: json.loads(report)),
        mock.patch.object(merge, "_write_tar", lambda *a: copying.append(cpu_seconds(lambda: write_report(*a))[0])),
    ):
        return cpu_seconds(lambda: merge.merge(workspace, out))[0] - sum(copying), peak_megabytes()


def start_rank(location, block):
    """The only rank, which reads from all 32 lanes. No tar is there, so `block` stands for each block."""
    import webdataset  # noqa: F401  (A rank needs it to read a block, and it imports PyTorch.)

    with mock.patch.multiple(ShardSet, read_block=lambda *_: block, prefetch=lambda *_: None):
        start, imports = time.monotonic(), peak_megabytes()
        PairStream([ShardSet(location)], BATCH_TOKENS, seed=0).batch(5_000_000)
        return time.monotonic() - start, sum(os.times()[:4]), peak_megabytes(), imports


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def trillion(corpus):
    out, block = corpus.folder / "trillion", ShardSet(str(corpus.shards)).read_block("train", 0)
    seconds, peak = in_new_process(merge_without_tars, out, corpus.shards / "tokenizer")
    yield row("merge without copying, CPU seconds", seconds)
    yield row("  peak MB", peak)
    yield row("manifest, MB", (out / "manifest.json").stat().st_size / 1e6)
    yield row("  block indexes, MB", megabytes_in(out / "blocks"))
    yield row("  tars", len(ShardSet(str(out)).shards))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=out)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, location in (("in a folder", str(out)), ("at a URL", f"http://127.0.0.1:{server.server_port}")):
            wall, cpu, peak, imports = in_new_process(start_rank, location, block)
            yield row(f"a rank's start {name}, wall seconds", wall, "<= 10")
            yield row("  CPU seconds, with imports", cpu, "<= 10")
            yield row("  peak MB", peak, "<= 500")
            yield row("  of which Python and its imports", imports)
        server.shutdown()


PARTS = {part.__name__: part for part in (loading, resuming, building, scaling, stages, trillion)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Some of: {', '.join(PARTS)}.")
    parser.add_argument("--megabytes", type=float, default=1000, help="The size of `scaling` and `stages`, unpacked.")
    parser.add_argument("--repeats", type=int, default=3, help="The other parts give the median of this many runs.")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")
    with TemporaryDirectory() as folder:
        corpus = Corpus(Path(folder), args.megabytes, args.repeats)
        for name in args.parts or list(PARTS)[:4]:
            log(f"Measuring {name}.")
            show_table(list(PARTS[name](corpus)), (name, "measured", "target"))


if __name__ == "__main__":
    main()
