"""Building one bucket: documents are split into training and validation, tokenized and packed."""

import itertools
import zlib
from collections import Counter
from functools import lru_cache
from pathlib import Path

import numpy as np

from polyenc_core.storage import replacing, write_json
from shards.build.packing import TokenizedDocuments, WordCache, join_sentences
from shards.build.plan import Bucket
from shards.build.pool import Worker
from shards.build.scatter import gather_documents
from shards.readers.records import Document
from shards.text.read_stats import ReadStats
from shards.tokenizer import TextTokenizer


@lru_cache(maxsize=1)
def _words_of(tokenizer: Path) -> WordCache:
    return WordCache(TextTokenizer.read(tokenizer))


def _split(documents: list[Document], fraction: float, bucket: Bucket) -> dict[str, list[Document]]:
    """The documents are shuffled already. Copies of one are neighbours, and stay on one side."""
    groups = [list(copies) for _, copies in itertools.groupby(documents, lambda document: document.texts)]
    # Rounded over the run of buckets, since one bucket of books holds fewer than 1 / fraction. The first rounds up.
    before, after = (int(np.ceil(fraction * len(groups) * number)) for number in (bucket.number, bucket.number + 1))
    held_out = max(0, min(after - before, len(groups) - 1))
    return {
        "valid": [d for group in groups[:held_out] for d in group],
        "train": [d for group in groups[held_out:] for d in group],
    }


def build_bucket(worker: Worker, bucket: Bucket) -> None:
    workspace = worker.workspace
    config, words, stats = workspace.config, _words_of(workspace.tokenizer), ReadStats()
    specials = words.tokenizer.special_tokens.pair_specials
    budget = config.max_tokens - specials
    random = np.random.default_rng([config.seed, bucket.number])
    splits = _split(list(gather_documents(workspace, bucket, stats)), config.valid_share, bucket)
    blocks, counts, lengths = [], Counter[str](), np.zeros(config.max_tokens + 1, np.int64)
    with replacing(workspace.bucket_file(bucket, "blocks")) as tmp_path, tmp_path.open("wb") as file:
        for (split, documents), kind in itertools.product(splits.items(), ("prose", "conversation")):
            if not (chosen := [document for document in documents if document.kind == kind]):
                continue
            if config.long_texts and kind == "prose":
                chosen = join_sentences(chosen, words, budget)
            tokenized = TokenizedDocuments(chosen, words, budget)
            counts.update(
                {
                    "text_tokens": tokenized.token_count,
                    "unknown_tokens": tokenized.unknown_count,
                    "cut_pairs": tokenized.cut_count,
                    f"{split}_documents": len(chosen),
                }
            )
            for block in tokenized.blocks(random):
                pair_lengths = block.pair_lengths(budget) + specials
                lengths += np.bincount(pair_lengths, minlength=len(lengths))
                counts[f"{kind}_pairs"] += len(pair_lengths)
                counts[f"{split}_text_tokens"] += len(block.tokens)
                members = {
                    name: [file.tell(), file.write(data), zlib.crc32(data)] for name, data in block.to_sample().items()
                }
                blocks.append(
                    {"split": split, "pairs": len(pair_lengths), "tokens": int(pair_lengths.sum()), "members": members}
                )
    report = {"tally": stats.to_json(), "counts": counts, "lengths": lengths.tolist(), "blocks": blocks}
    write_json(workspace.bucket_file(bucket, "json"), report, indent=None)
