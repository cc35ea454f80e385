"""R@1 of 20 for polyenc's heads and sentence-transformers, on one budget: 2 epochs, batch 64, 128 tokens.

A contender is NAME or NAME:KEY=VALUE,... where NAME is a head, default (no --arch), lexical (our lexical part alone),
st (sentence-transformers' bi-encoder) or st-late (its multi-vector encoder). All train on the same nine tenths of the
training file. The other tenth fits the same lexical part for each, and chooses settings. The test file judges.
"""

import argparse
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from finetune.config import FinetuneConfig
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.data.splitting import TaskData, TrainingFile
from finetune.evaluation.report import collect, mean_metrics, metric_cell
from finetune.evaluation.scoring import ModelScorer, Scores
from finetune.sources.source import StoredModel
from finetune.training.score_weights import counted_lexicon, fit_weights
from polyenc.commands.demo import write_conversations
from polyenc_core.console import say, show_table
from polyenc_core.processes import polyenc_command
from pretrain.model.locating import locate_model

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
EPOCHS, BATCH, CONTEXT_TOKENS = 2, 64, 128


def chit_chat(folder):
    """Every 14th of the demo's training conversations, and all of its held-out ones."""
    train, test = folder / "train.jsonl", folder / "test.jsonl"
    if not train.exists():
        write_conversations(folder / "all.jsonl", test)
        train.write_text("".join((folder / "all.jsonl").read_text().splitlines(keepends=True)[::14]))
    return str(train), str(test)


def by_vectors(task, encode_contexts, encode_candidates, score=lambda context, vectors, rows: vectors[rows] @ context):
    """Cosines, times the 20 that they were trained with."""
    examples, texts = task.examples, task.all_candidates
    contexts = encode_contexts([examples.strings(examples.contexts[row]) for row in task.rows])
    vectors, lists = encode_candidates(examples.strings(texts)), map(task.candidates, task.rows)
    return [
        Scores(row, candidates, 20 * score(context, vectors, texts.searchsorted(candidates)))
        for row, context, candidates in zip(task.rows, contexts, lists, strict=True)
    ]


def with_lexical(neural, train, parts):
    """A peer's metrics for each part, with a lexical part fitted on the first as `polyenc finetune` does it."""
    peer = SimpleNamespace(text_format=SimpleNamespace(turns=None))
    scorer = ModelScorer(StoredModel(peer, None, ""))
    answers = fit_weights(scorer, neural[0], parts[0], counted_lexicon(train, scorer, parts[0]))
    scorer.stored = StoredModel(peer, None, "", answers)
    return [
        mean_metrics(collect(scorer.with_lexical(scored, part), part), part)
        | {"neural": mean_metrics(collect(scored, part), part)}
        for scored, part in zip(neural, parts, strict=True)
    ]


def no_model(args, keys, train, parts):
    return [by_vectors(part, *[lambda texts: np.zeros((len(texts), 1))] * 2) for part in parts]


def train_peer(model, keys, train):
    from benchmarks import sentence_peer

    for module in model.modules() if "dropout" in keys else ():
        if type(module).__name__ == "Dropout":
            module.p = float(keys["dropout"])
    if keys.get("freeze_embeddings") == "true":
        model[0].auto_model.embeddings.requires_grad_(False)
    sentence_peer.trainer(
        model,
        [train.example(row) for row in range(len(train))],
        int(keys.get("hard_negatives", 0)),
        scale=float(keys.get("scale", 20)),
        learning_rate=float(keys.get("lr", 1e-3)),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        warmup_steps=0.05,
        seed=int(keys.get("seed", 0)),
    ).train()


def sentence_transformers(args, keys, train, parts):
    from benchmarks import sentence_peer

    model = sentence_peer.load(locate_model(args.init), CONTEXT_TOKENS)
    train_peer(model, keys, train)

    def encode(texts):
        return model.encode(texts, batch_size=64, normalize_embeddings=True)

    return [
        by_vectors(part, lambda contexts: encode([sentence_peer.joined(model, c) for c in contexts]), encode)
        for part in parts
    ]


def multi_vector_encoder(args, keys, train, parts):
    """ColBERT: each token of the context takes its best match in the candidate, and their mean is the score."""
    from sentence_transformers import MultiVectorEncoder
    from transformers import set_seed

    from benchmarks import sentence_peer

    set_seed(int(keys.get("seed", 0)))  # For its new projection.
    model = sentence_peer.load(
        locate_model(args.init), CONTEXT_TOKENS, MultiVectorEncoder, similarity_fn_name="meanmaxsim"
    )
    if keys.get("projection") == "false":
        del model[1]
    train_peer(model, keys, train)

    def encode_contexts(contexts):
        return model.encode_query([sentence_peer.joined(model, turns) for turns in contexts], batch_size=64)

    def score(context, vectors, rows):
        return model.similarity([context], [vectors[row] for row in rows])[0].cpu().numpy()

    return [by_vectors(part, encode_contexts, model.encode_document, score) for part in parts]


def ours(args, arch, keys, run):
    def polyenc(*argv):
        return subprocess.run(polyenc_command(list(map(str, argv))), stdout=subprocess.PIPE, check=True).stdout

    # The peer is judged by its last step, so ours gets no choice among checkpoints either.
    keys = {
        "epochs": EPOCHS,
        "global_batch_size": BATCH,
        "max_context_tokens": CONTEXT_TOKENS,
        "valid_epochs": 99,
        **keys,
    }
    if "steps" in keys:
        del keys["epochs"]
    head = [] if arch == "default" else ["--arch", arch]
    settings = (word for key, value in keys.items() for word in ("--set", f"{key}={value}"))
    polyenc("finetune", "--train", args.train, "--init", args.init, *head, "--out", run, *settings)
    held_out = json.loads((run / "model/polyenc.json").read_text())["held_out"]
    return [held_out, *([json.loads(polyenc("evaluate", run, "--data", args.test, "--json"))] if args.test else [])]


PEERS = {"lexical": no_model, "st": sentence_transformers, "st-late": multi_vector_encoder}


def results_of(contender, seed, args, train, parts):
    """The figures for each part."""
    name, _, settings = contender.partition(":")
    keys = {**dict(item.split("=") for item in settings.split(",") if item), "seed": seed}
    kept = args.out / f"{contender}-{seed}.json"
    if not kept.exists() or len(json.loads(kept.read_text())) != len(parts):
        if name in PEERS:
            results = with_lexical(PEERS[name](args, keys, train, parts), train, parts)
        else:
            results = ours(args, name, keys, args.out / f"{contender}-{seed}")
        kept.write_text(json.dumps(results))
    return json.loads(kept.read_text())


def cell(by_seed):
    """One seed with its interval, or else the mean with each seed's figure."""
    if len(by_seed) == 1:
        return metric_cell(by_seed[0], "recall@1")
    each = [100 * result["recall@1"] for result in by_seed]
    return f"{np.mean(each):.1f} ({', '.join(f'{figure:.1f}' for figure in each)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["lexical", "st", "default"])
    parser.add_argument("--train", required=True, help="A task file, or chit-chat, which brings its own test.")
    parser.add_argument("--test")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--init", default=BERT_TINY)
    parser.add_argument("--out", type=Path, required=True, help="Runs and results are kept here, and not made twice.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.train == "chit-chat":
        args.train, args.test = chit_chat(args.out)
    data = TaskData.split(TrainingFile.read(config := FinetuneConfig.build({"train": args.train})), config)
    parts = [
        EvaluationSet(data.valid),
        *([EvaluationSet(ExampleSet.of(read_examples(args.test, TaskOptions())))] if args.test else []),
    ]
    rows = []
    for contender in args.contenders:
        by_seed = [results_of(contender, seed, args, data.train, parts) for seed in range(args.seeds)]
        alone = [results[-1].get("neural", results[-1]) for results in by_seed]
        rows.append([contender, *map(cell, zip(*by_seed, strict=True)), cell(alone)])
        say("  ".join(rows[-1]))
    show_table(
        rows,
        [
            "R@1",
            f"held out ({len(data.valid):,})",
            *([f"test ({len(parts[1].rows):,})"] if args.test else []),
            "its neural part",
        ],
    )


if __name__ == "__main__":
    main()
