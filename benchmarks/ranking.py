"""The paper's timing table, exact scoring against the plain attentions, approximate search, encoding and mining.

Times do not depend on the weights, so `table` and `encoding` use a BERT-base-sized tower with random ones. Recall does,
so `approximate`, `lexical` and `mining` take a trained model and real texts. `late` needs both.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from benchmarks.accuracy import BERT_TINY
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example, TaskOptions
from finetune.data.readers import read_examples
from finetune.evaluation.mining import with_hard_negatives
from finetune.model.head_config import HeadConfig
from finetune.model.texts import TextFormat
from finetune.model.towers import build_model
from finetune.model.vectors import CandidateVectors
from finetune.search.clusters import DEFAULT_SEARCH_SHARE, Clusters
from finetune.search.index import Index
from finetune.search.indexing import encode_texts
from finetune.search.ranker import Ranker
from finetune.search.records import Records
from finetune.search.searching import encode_contexts
from finetune.sources import load_model
from finetune.sources.source import StoredModel
from polyenc_core.console import format_bytes, say, show_table
from pretrain.devices import choose_device
from pretrain.model.locating import locate_model
from shards.tokenizer import TextTokenizer

DEVICE = choose_device(None)
TOP = 10


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleaved(functions, items):
    """Each function's mean time for an item, after one call to warm up."""
    for function in functions.values():
        function(items[0])
    times = [{name: seconds(function, item) for name, function in functions.items()} for item in items]
    return {name: statistics.mean(turn[name] for turn in times) for name in functions}


def base_ranker(tower, arch, codes=1):
    tokenizer = TextTokenizer.open(locate_model(BERT_TINY))
    head_config = HeadConfig(arch, codes, "learnt", "mean", 1, True, 0.2, TextFormat(tokenizer.special_tokens, 360, 72))
    return Ranker(StoredModel(build_model(head_config, [tower]).to(DEVICE).eval(), tokenizer, "base"))


def context_vectors(ranker, turns):
    return encode_contexts(ranker._stored, ranker._model, [turns])


def two_attentions(vectors, candidates):
    attended = (candidates @ vectors.T).softmax(-1) @ vectors
    return (attended * candidates).sum(-1).topk(TOP)


def mixed_vectors(ranker, texts):
    """Real vectors, mixed to 100,000. Encoding so many takes long, and scoring's time barely depends on them."""
    real = encode_texts(ranker._stored, texts).rows
    return CandidateVectors(real.mean(0) + torch.randn(100_000, len(real)) @ (real - real.mean(0)) / len(real) ** 0.5)


def table(args, examples):
    tower, contexts = (
        BertModel(BertConfig()),
        [example.context for example in examples[:: len(examples) // args.contexts]],
    )
    rankers = {"bi": base_ranker(tower, "bi"), **{f"poly {m}": base_ranker(tower, "poly", m) for m in (16, 64, 360)}}
    replies = [example.responses[0] for example in examples[:256]]
    many = mixed_vectors(rankers["bi"], replies)
    indexes = {
        n: Index.of(Records.of({row: str(row) for row in range(n)}, False), many[:n], "base", False)
        for n in (1000, 100_000)
    }
    vectors = {name: [context_vectors(ranker, turns) for turns in contexts] for name, ranker in rankers.items()}
    work = {}
    for name, ranker in rankers.items():
        work[name, "encoding"] = lambda row, ranker=ranker: context_vectors(ranker, contexts[row])
        for count, index in indexes.items():
            work[name, count] = lambda row, encoded=vectors[name], index=index, scoring=ranker._model.scoring: (
                index.search(scoring, encoded[row], TOP)
            )
        work[name, "request"] = lambda row, ranker=ranker: ranker.rank(contexts[row], indexes[100_000], TOP)
    placed = many.rows.to(DEVICE)
    work["plain"] = lambda row: two_attentions(vectors["poly 64"][row].vectors[0], placed)
    times = interleaved(work, range(len(contexts)))
    cross = base_ranker(tower, "cross")
    pair = statistics.mean(seconds(cross.score, turns, replies[:4]) for turns in contexts) / 4
    rows = [
        [name, *(f"{1000 * times[name, part]:,.1f}" for part in ("encoding", 1000, 100_000, "request"))]
        for name in rankers
    ]
    rows.append(
        [
            f"cross (from {4 * len(contexts)} pairs)",
            "",
            f"{1e6 * pair:,.0f}",
            f"{1e8 * pair:,.0f}",
            f"{1e8 * pair:,.0f}",
        ]
    )
    show_table(rows, ["ms", "encode context", "score 1,000", "score 100,000", "request at 100,000"])
    say(f"poly 64 scoring against the two attentions: {times['plain'] / times['poly 64', 100_000]:.2f} times as fast")
    say(f"poly 64 request against bi: {times['poly 64', 'request'] / times['bi', 'request']:.2f} times the time")


def encoding(args, examples):
    from benchmarks import sentence_peer

    tower, texts = BertModel(BertConfig()), [example.responses[0] for example in examples[:256]]
    with tempfile.TemporaryDirectory() as folder:
        tower.save_pretrained(folder)
        AutoTokenizer.from_pretrained(locate_model(BERT_TINY)).save_pretrained(folder)
        peer, ranker = sentence_peer.load(folder, 72), base_ranker(tower, "bi")
        assert np.allclose(0.2 * peer.encode(texts[:8]), encode_texts(ranker._stored, texts[:8]).rows, atol=1e-3)
        work = {
            "ours": ranker.index,
            **{size: lambda texts, size=size: peer.encode(texts, batch_size=size) for size in (32, 128)},
        }
        times = interleaved(work, [texts])
    say(
        f"Encoding: {len(texts) / times['ours']:.0f} candidates/s, "
        f"{min(times[32], times[128]) / times['ours']:.2f} times sentence-transformers at its better batch size"
    )


def real_texts(count):
    """Chit-Chat's messages, then runs of two to five consecutive ones, each cut to 24 words."""
    import chitchat_dataset

    messages = [
        item["text"].split()
        for talk in chitchat_dataset.Dataset().values()
        for turn in talk["messages"]
        for item in turn
    ]
    texts = {}
    for run in range(1, 12):
        for start in range(len(messages)):
            if words := [word for message in messages[start : start + run] for word in message[: 24 // run]]:
                texts[" ".join(words).lower()] = None
            if len(texts) == count:
                return list(texts)
    raise ValueError(f"There are only {len(texts):,} texts.")


def approximate(args, examples):
    ranker, texts = Ranker.load(args.model), real_texts(max(args.sizes))
    everything, scoring = encode_texts(ranker._stored, texts), ranker._model.scoring
    contexts = [context_vectors(ranker, example.context).separate()[0] for example in examples[:: len(examples) // 200]]
    rows = []
    for size in args.sizes:
        started, clusters = time.perf_counter(), Clusters.of(everything[:size])
        built, candidates = time.perf_counter() - started, everything[:size]
        index = Index(Records.of(dict(enumerate(texts[:size])), False), candidates, "", clusters, "")
        work = {share: partial(index.search, scoring, top=TOP, fraction=share) for share in (1, *args.shares)}
        times, exact = interleaved(work, contexts[::4]), [work[1](context).rows[0].tolist() for context in contexts]
        for share in args.shares:
            recall = found_of(exact, [work[share](context).rows[0].tolist() for context in contexts])
            extra = clusters.centroids.nbytes + clusters.codes.nbytes + clusters.members.values.nbytes
            sizes = f"{format_bytes(candidates.rows.nbytes)} + {format_bytes(extra)}"
            rows.append(
                [
                    size,
                    str(share),
                    f"{recall:.1%}",
                    f"{1000 * times[1]:.1f}",
                    f"{1000 * times[share]:.1f}",
                    f"{times[1] / times[share]:.1f}",
                    f"{built:.0f}",
                    sizes,
                ]
            )
    show_table(
        rows,
        [
            "candidates",
            "share",
            "of exact top 10",
            "exact ms",
            "approximate ms",
            "ratio",
            "build s",
            "vectors + clusters",
        ],
    )
    say(f"{ranker}. The process holds {format_bytes(psutil.Process().memory_info().rss)}.")


def stored_bytes(index):
    with tempfile.TemporaryDirectory() as folder:
        index.save(folder)
        return format_bytes(sum(path.stat().st_size for path in Path(folder).iterdir()))


def found_of(exact, found):
    pairs = zip(exact, found, strict=True)
    return np.mean([len(set(best) & set(rows)) / len(best) for best, rows in pairs if best])


def late(args, examples):
    """Token vectors are 128 wide under any tower, so a BERT-base can search the trained model's index."""
    trained, texts = Ranker.load(args.model), real_texts(100_000)
    started, index = time.perf_counter(), trained.index(texts, approximate=True)
    say(f"{len(index.vectors.rows):,} tokens, indexed in {time.perf_counter() - started:.0f} s.")
    batch = [example.context for example in examples[:: len(examples) // 100]]

    def best(share):
        return [[result.id for result in results] for results in trained.rank(batch, index, TOP, search_share=share)]

    exact = best(1)
    for share in args.shares:
        say(f"A share of {share} finds {found_of(exact, best(share)):.1%} of the exact top {TOP}.")
    tower = BertModel(BertConfig())
    bi, wide = base_ranker(tower, "bi"), base_ranker(tower, "late")
    bi_index = Index.of(Records.of(dict(enumerate(texts)), False), mixed_vectors(bi, texts[:64]), "base", False)
    index.model = "base"
    work = {
        "bi, exact": partial(bi.rank, candidates=bi_index, top=TOP),
        **{
            f"late, share {share}": partial(wide.rank, candidates=index, top=TOP, search_share=share)
            for share in (*args.shares, 1)
        },
    }
    contexts = batch[:: len(batch) // args.contexts]
    times = [interleaved(work, asked) for asked in (contexts, [turns[-1:] for turns in contexts])]
    rows = [
        [name, *(f"{1000 * part[name]:.0f} ({part[name] / part['bi, exact']:.2f})" for part in times)] for name in work
    ]
    show_table(rows, ["ms for a request (times bi's)", "whole context", "last turn alone"])
    say(f"With their texts, the indexes take {stored_bytes(index)} for late, and {stored_bytes(bi_index)} for bi.")


def lexical(args, examples):
    """Whole requests to a model with its lexical part and without it, and the time to index."""
    ranker, rows = Ranker.load(args.model), []
    neural = Ranker(replace(ranker._stored, answers=replace(ranker._stored.answers, lexicon=None)))
    contexts = [example.context for example in examples[:: len(examples) // 100]]
    for size in args.sizes:
        texts, started = real_texts(size), time.process_time()
        index = ranker.index(texts, approximate=True)
        len(index.bags)  # An index in memory makes them on first use.
        built = time.process_time() - started
        exact = [[result.id for result in results] for results in ranker.rank(contexts, index, TOP, search_share=1)]
        for share in (1, *args.shares):
            work = {
                model: partial(model.rank, candidates=index, top=TOP, search_share=share) for model in (ranker, neural)
            }
            whole, alone = interleaved(work, contexts).values()
            found = found_of(exact, [[result.id for result in results] for results in work[ranker](contexts)])
            rows.append(
                [
                    size,
                    f"{built:.0f}",
                    str(share),
                    f"{1000 * alone:.1f}",
                    f"{1000 * whole:.1f}",
                    f"{whole / alone:.2f}",
                    f"{found:.1%}",
                ]
            )
    show_table(rows, ["candidates", "CPU s to index", "share", "ms without", "ms with", "ratio", "of exact top 10"])


def mining(args, _):
    """CPU time from the examples to their negatives, without the start of the command."""
    from chitchat_dataset import ConversationDataset

    pairs = [
        Example(turns[max(0, row - 2) : row], [turns[row]])
        for turns in ([turn for turn in talk if turn.strip()] for talk in ConversationDataset())
        for row in range(1, len(turns))
    ]
    stored, rows = load_model(args.model), []
    for count in args.rows:
        examples, started = ExampleSet.of(pairs[:count]), time.process_time()
        mined = [example.negatives for example in with_hard_negatives(stored, examples, 15, 0, 0.05)]
        taken = time.process_time() - started
        exact = [
            example.negatives
            for example in itertools.islice(with_hard_negatives(stored, examples, 15, 0, 0.05, 1), 256)
        ]
        rows.append([len(examples), f"{taken:.1f}", f"{found_of(exact, mined[:256]):.1%}"])
    show_table(rows, ["rows", "CPU s", "of the exact 15 negatives"])


def main():
    parts = {
        "table": table,
        "encoding": encoding,
        "approximate": approximate,
        "late": late,
        "lexical": lexical,
        "mining": mining,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument(
        "--data", required=True, help="A task file, such as ConvAI2's validation set, for contexts and replies."
    )
    parser.add_argument("--model", type=Path, help="A trained model, for all parts but `table` and `encoding`.")
    parser.add_argument("--contexts", type=int, default=10)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 100_000], help="For `mining`.")
    parser.add_argument("--shares", type=float, nargs="+", default=[DEFAULT_SEARCH_SHARE])
    args = parser.parse_args()
    examples = list(read_examples(args.data, TaskOptions()))
    torch.manual_seed(0)
    for part in args.parts:
        parts[part](args, examples)


if __name__ == "__main__":
    main()
