"""Building shard sets in this process, and reading them back with none of our own code."""

import json
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, settings

from shards.build import packing, plan
from shards.build.stages import Build
from shards.config import CorpusOptions, ShardConfig
from shards.readers import assemble_in_memory, detect_format, read_records
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)


def build(inputs, out, stage=None, task=(0, 1), overwrite=False, **keys):
    config = ShardConfig.build({"vocab_size": 500, "workers": 1, **keys})
    names = [str(path) for path in (inputs if isinstance(inputs, list) else [inputs])]
    Build(names, out, config, overwrite).run(stage, *task)
    return out


def small_pieces(size=16_000):
    """So that a small corpus has many parts and buckets."""
    return mock.patch.multiple(plan, BUCKET_BYTES=size, PART_BYTES=size)


def small_blocks(tokens=600):
    return mock.patch.multiple(packing, BLOCK_TOKENS=tokens, PIECE_TOKENS=tokens // 6)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def reference_tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json"))


def stored_pairs(folder, *splits):
    """Each pair as (its turns' ids, oldest first; its label's ids), by stock webdataset and the manual."""
    import webdataset

    tars = [str(path) for split in splits or ("train", "valid") for path in sorted(folder.glob(f"{split}-*.tar"))]
    budget = manifest_of(folder)["max_tokens"]
    pairs = []
    for block in webdataset.WebDataset(tars, shardshuffle=False).decode() if tars else ():
        texts = [text.tolist() for text in np.split(block["tokens.npy"], block["lengths.npy"].astype(int).cumsum())]
        for label, context, _ in block["pairs.npy"].tolist():
            assert 0 < context < budget
            turns, turn = [], block["parents.npy"][label]
            while turn >= 0 and sum(map(len, turns)) + len(turns) - 1 < context:
                turns.insert(0, texts[turn])
                turn = block["parents.npy"][turn]
            pairs.append((turns, texts[label]))
    return pairs


def text_pairs(folder, *splits):
    """Sorted (turns, label), decoded."""
    decode = reference_tokenizer(folder).decode
    return sorted(
        (tuple(decode(turn).strip() for turn in turns), decode(label).strip())
        for turns, label in stored_pairs(folder, *splits)
    )


def read(path, **keys):
    """A file's format, documents and counts, without a build."""
    options = CorpusOptions.build(keys)
    source, stats = InputFile(path, options), ReadStats()
    name = detect_format(source)
    return name, list(assemble_in_memory(read_records(source, name, options, stats), name, options, stats)), stats


def texts_of(path, **keys):
    return [document.texts for document in read(path, **keys)[1]]


def sequences_of(batch):
    """A batch as a list of (tokens, segments, targets, is false)."""
    ends = batch.lengths.cumsum().tolist()
    arrays = [array.tolist() for array in (batch.tokens, batch.segments, batch.targets)]
    return [
        (*(tuple(array[end - length : end]) for array in arrays), is_false)
        for end, length, is_false in zip(ends, batch.lengths.tolist(), batch.is_false.tolist(), strict=True)
    ]
