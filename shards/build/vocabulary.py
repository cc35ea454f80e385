"""Training a tokenizer on a bounded sample of a corpus."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import orjson

from polyenc_core.console import log
from polyenc_core.errors import UserError
from polyenc_core.settings import refuse_changes
from polyenc_core.storage import Json, check_target, staged
from polyenc_core.urls import redact
from shards.build.plan import Input, changes_between, describe_inputs, identify, survey
from shards.build.scatter import gather_documents
from shards.build.workspace import Workspace
from shards.config import TokenizerConfig
from shards.formats import TOKENIZER
from shards.readers import assemble_in_memory, read_records
from shards.readers.records import Document
from shards.text.files.inputs import InputFile
from shards.text.read_stats import Limit, ReadStats
from shards.tokenizer import TextTokenizer

MAX_SAMPLED_FILES = 2000


def _limit(characters: float) -> Limit:
    """It ends with the item that reaches this many."""
    return Limit(math.ceil(characters) - 1)


def _texts(documents: Iterable[Document], budget: float) -> Iterator[str]:
    return _limit(budget).take((text for document in documents for text in document.texts), len)


def _sample_budgets(inputs: Sequence[Input], config: TokenizerConfig) -> Iterator[tuple[list[Input], float]]:
    """Each source and its part of the sample: by the square root of its size, so that a small one counts too."""
    sources: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        sources[item.source].append(item)
    weights = [sum(item.unpacked_bytes for item in files) ** 0.5 for files in sources.values()]
    for files, weight in zip(sources.values(), weights, strict=True):
        yield files, config.sample_mb * 1e6 * weight / sum(weights)


def sample_from_buckets(workspace: Workspace) -> Iterator[str]:
    """Any bucket is a fair sample of its source, and no input is opened again."""
    for files, budget in _sample_budgets(workspace.plan.inputs, workspace.config):
        buckets = (bucket for bucket in workspace.plan.buckets if bucket.source == files[0].source)
        yield from _texts((d for bucket in buckets for d in gather_documents(workspace, bucket, ReadStats())), budget)


def sample_from_files(inputs: Sequence[Input], config: TokenizerConfig) -> Iterator[str]:
    """The beginning of each file, so that terabytes need not be parsed."""
    for files, budget in _sample_budgets(inputs, config):
        files = files[:: 1 + len(files) // MAX_SAMPLED_FILES]
        for item in files:
            records = read_records(InputFile(item.file, config), item.format, config, ReadStats())
            records = _limit(budget / len(files)).take(records, lambda record: len(orjson.dumps(record[1])))
            yield from _texts(assemble_in_memory(records, item.format, config, ReadStats()), budget / len(files))


def _description(inputs: Sequence[Input], config: TokenizerConfig) -> Json:
    return {"inputs": describe_inputs(inputs), "settings": config.defining()}


def plan_tokenizer(names: Sequence[str], out: Path, config: TokenizerConfig, overwrite: bool) -> list[Input] | None:
    """The inputs, checked; or None if the tokenizer is finished. Nothing is written."""
    check_target(out, TOKENIZER)
    surveyed = survey(names, config)
    if overwrite or not TOKENIZER.is_at(out):
        return surveyed
    finished = TOKENIZER.read(out)
    inputs = identify(surveyed, finished["inputs"], (out / TOKENIZER.marker).stat().st_mtime)
    refuse_changes(out, changes_between(finished, _description(inputs, config)))
    return None


def train_tokenizer(names: Sequence[str], out: Path, config: TokenizerConfig, overwrite: bool) -> None:
    if (surveyed := plan_tokenizer(names, out, config, overwrite)) is None:
        log(f"{out} is already finished.")
        return
    inputs = identify(surveyed)
    texts = sample_from_files(inputs, config)
    if (first := next(texts, None)) is None:
        raise UserError(
            f"{', '.join(map(redact, names))} holds no document of two words and no conversation of two turns. "
            "Check the path, and --format."
        )
    tokenizer = TextTokenizer.train(itertools.chain([first], texts), config.vocab_size, config.cased)
    with staged(out, TOKENIZER) as folder:
        tokenizer.save(folder)
        TOKENIZER.seal(folder, _description(inputs, config))
    log(f"Wrote a tokenizer of {tokenizer.size:,} entries to {out}.")
