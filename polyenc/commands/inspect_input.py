"""`polyenc inspect` on an input file: what `finetune` and `shard` would each make of it."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import orjson

from finetune.data.example_set import digest
from finetune.data.examples import TaskOptions, TaskReadStats
from finetune.data.readers import TASK_READERS, check_answered, detect_task_format, examples_in
from polyenc_core.console import log
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from shards.config import CorpusOptions
from shards.readers import READERS, assemble_in_memory, detect_format, read_records
from shards.readers.records import Document, Record
from shards.text.files.inputs import InputFile, expand_inputs
from shards.text.files.splits import DOCUMENTS, TRAIN
from shards.text.read_stats import Limit, ReadStats

# Of a larger file, only so much text is counted.
COUNTED_CHARACTERS = 50_000_000
_SHOWN = 3


def _as_task(path: Path, given: Json, stats: ReadStats, limit: Limit) -> Json:
    options = TaskOptions.build(given)
    sources = [InputFile(file, options, limit=limit) for file in expand_inputs([str(path)], TRAIN, log)]
    examples = itertools.chain.from_iterable(examples_in(source, options, stats) for source in sources)
    counts, distinct, first = dict.fromkeys(("examples", "responses", "negatives"), 0), set[bytes](), list[Json]()
    unanswered: list[int] = []
    # Earlier turns come again in each example, and would reach the limit in a small file.
    for example in limit.take(examples, lambda e: sum(map(len, [e.context[-1], *e.responses, *e.negatives]))):
        counts["examples"] += 1
        unanswered += [example.line] * example.is_out_of_scope
        counts["responses"] += len(example.responses)
        counts["negatives"] += len(example.negatives)
        distinct.update(map(digest, example.responses))
        if len(first) < _SHOWN:
            first.append(
                {"context": example.context, "responses": example.responses, "negatives": len(example.negatives)}
            )
    if not first and stats.bad_lines:
        raise UserError(_strict_refusal(stats))
    if not first:
        raise UserError(f"{path} holds no examples. Check the file, --format and --reply-role.")
    if unanswered:
        check_answered(path, counts["examples"], len(unanswered), f"line {unanswered[0]}")
    names = dict.fromkeys(str(detect_task_format(source)) for source in sources)
    return {"format": ", ".join(names), **counts, "distinct_responses": len(distinct), "first_examples": first}


def _without_copies(records: Iterable[Record], options: CorpusOptions, stats: ReadStats) -> Iterator[Record]:
    seen: set[bytes] = set()
    for key, record in records:
        name = digest(orjson.dumps(record).decode())
        if key is None and options.drop_duplicates and name in seen:
            stats.skip("duplicate")
        else:
            seen.add(name)
            yield key, record


def _documents(
    files: list[Path], name: str, options: CorpusOptions, stats: ReadStats, limit: Limit
) -> Iterator[Document]:
    """As in a build, only some formats join the records of several files."""
    records = (
        (key if key is None or READERS[name].spans_files else f"{number}/{key}", record)
        for number, file in enumerate(files)
        for key, record in read_records(InputFile(file, options, limit=limit), name, options, stats)
    )
    counted = limit.take(records, lambda record: len(orjson.dumps(record[1])))
    return assemble_in_memory(_without_copies(counted, options, stats), name, options, stats)


def _as_corpus(path: Path, given: Json, stats: ReadStats, limit: Limit) -> Json:
    options = CorpusOptions.build(given)
    files, by_format = expand_inputs([str(path)], (*DOCUMENTS, *TRAIN), log), dict[str, list[Path]]()
    for source in (InputFile(file, options) for file in files):
        if len(files) == 1 or not source.is_empty:
            by_format.setdefault(detect_format(source), []).append(source.path)
    documents = (item for name in by_format for item in _documents(by_format[name], name, options, stats, limit))
    count, first = 0, list[Json]()
    for document in documents:
        count += sum(document.is_response)
        responses = itertools.compress(zip(document.texts, document.parents, strict=True), document.is_response)
        shown = itertools.islice(responses, _SHOWN - len(first))
        first += [{"input": document.texts[parent], "label": text} for text, parent in shown]
    units = dict.fromkeys(READERS[name].unit for name in by_format)
    return {"format": ", ".join(by_format), "unit": ", ".join(units), "pairs": count, "first_pairs": first}


def _strict_refusal(stats: ReadStats) -> str:
    return f"{stats.bad_lines[0]}. Fix or remove it, or add --set skip_bad_rows=true."


def describe_input(path: Path, given: Json) -> Json:
    """A count is None where its command would refuse the file. If both would, so does this."""
    named = given.get("format")
    read_stats = {"finetune": TaskReadStats(), "shard": ReadStats()}
    limit = Limit(COUNTED_CHARACTERS)
    views: dict[str, Json] = {}
    refused: dict[str, str] = {}
    said = io.StringIO()  # Two readings of one file mostly have the same things to say.
    for command, view, formats in (("finetune", _as_task, TASK_READERS), ("shard", _as_corpus, READERS)):
        # --format may name a format of only one of the two.
        options = {**given, "format": None} if named not in formats and named in (*TASK_READERS, *READERS) else given
        try:
            with redirect_stderr(said):
                views[command] = view(path, options, read_stats[command], limit)
        except UserError as error:
            refused[command] = str(error)
    for line in dict.fromkeys(said.getvalue().splitlines()):
        log(line)
    is_corpus_format = named in READERS and named not in TASK_READERS
    if not views:
        raise UserError(refused["shard" if is_corpus_format or _is_no_task(path, given) else "finetune"])
    if named and (meant := "shard" if is_corpus_format else "finetune") in refused:
        raise UserError(refused[meant])

    task, corpus = views.get("finetune", {}), views.get("shard", {})
    is_corpus = not task or is_corpus_format or (task["format"] in ("conversations", "wikipedia") and not named)
    command = "shard" if corpus and is_corpus else "finetune"
    counts: dict[str, Any] = {
        key: task.get(key) for key in ("examples", "responses", "distinct_responses", "negatives")
    }
    counts["pairs"] = corpus.get("pairs") or None
    if task and read_stats["finetune"].bad_lines:
        refused["finetune"] = _strict_refusal(read_stats["finetune"])
        counts |= dict.fromkeys(task.keys() & counts.keys())
    if corpus and not corpus["pairs"]:
        refused["shard"] = "No pair can be made: a document needs two words, and a conversation two turns."
    stats = read_stats[command]
    mappings = list(stats.mappings.values())
    return {
        "type": "corpus" if command == "shard" else "task",
        **{key: value for key, value in views[command].items() if key in ("format", "unit")},
        "bytes": sum(file.stat().st_size for file in expand_inputs([str(path)])),
        "columns": {
            "used": {name: role for mapping in mappings for name, role in mapping.roles.items()},
            "unused": list(dict.fromkeys(name for mapping in mappings for name in mapping.unused)),
        },
        **counts,
        "counted": f"the first {COUNTED_CHARACTERS:,} characters" if limit.is_reached else "the whole file",
        "skipped": dict(stats.skipped),
        "bad_lines": stats.bad_lines,
        "notes": list(dict.fromkeys(mapping.note for mapping in mappings if mapping.note)),
        "refused": refused,
        **{key: value for key, value in views[command].items() if key.startswith("first_")},
    }


def _is_no_task(path: Path, given: Json) -> bool:
    """Whether `shard` knows better why the file is refused."""
    if given.get("format"):
        return False
    path = expand_inputs([str(path)], TRAIN)[0]
    source = InputFile(path, TaskOptions.build(given))
    is_table = (
        source.container not in ("text", "tar") or source.is_json_lines or source.is_json_array or given.get("columns")
    )
    return not (is_table or ".csv" in path.suffixes or ".tsv" in path.suffixes) and detect_task_format(source) is None
