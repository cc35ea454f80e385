"""Loading, resuming and building shard sets, each beside its reference in the same run.

All but `scaling` use the real conversations of chitchat-dataset, on one core, and count CPU time without imports.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import resource
import statistics
import subprocess
import time
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.generated_reddit import write_months
from polyenc_core.console import log, show_table
from polyenc_core.processes import polyenc_command
from shards.build.stages import Build
from shards.config import ShardConfig
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from shards.text.options import clean_text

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


def whole_command(inputs, out):
    """Wall seconds, CPU seconds, and the peak MB of all its processes together."""
    before, start, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    environment = {key: value for key, value in os.environ.items() if key != "TOKENIZERS_PARALLELISM"}
    command = polyenc_command(["shard", *map(str, inputs), "--out", str(out)])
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
    words = [word for talk in corpus.talks for text in talk for word in text.split()]
    months = write_months(corpus.folder, MONTHS, corpus.megabytes * 1e6 / MONTHS, words)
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


PARTS = {part.__name__: part for part in (loading, resuming, building, scaling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Some of: {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--megabytes", type=float, default=1000, help="The larger size of `scaling`, unpacked.")
    parser.add_argument("--repeats", type=int, default=3, help="The other parts give the median of this many runs.")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")
    with TemporaryDirectory() as folder:
        corpus = Corpus(Path(folder), args.megabytes, args.repeats)
        for name in args.parts or PARTS:
            log(f"Measuring {name}.")
            show_table(list(PARTS[name](corpus)), (name, "measured", "target"))


if __name__ == "__main__":
    main()
