"""Merging: the blocks of all buckets are shuffled into tars, and the manifest is written."""

import io
import json
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polyenc_core.console import ProgressBar
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import sha256_of
from polyenc_core.retries import retrying
from polyenc_core.storage import Json, remove, replacing, write_json
from shards.build.plan import Bucket, groups_within
from shards.build.workspace import Workspace
from shards.formats import SHARDS
from shards.readers import READERS
from shards.text.read_stats import ReadStats
from shards.tokenizer import FILES, TextTokenizer

Located = tuple[Bucket, Json]
_END_MARKER = 1024
_MEMBER_OVERHEAD = 1024  # A header, and at most this much padding again.


def _sample_bytes(workspace: Workspace, bucket: Bucket, block: Json, key: str) -> bytes:
    """The block as a stretch of tar, without the archive's end marker."""
    from webdataset import TarWriter

    sample: dict[str, Any] = {"__key__": key, "json": json.dumps({"source": bucket.source}).encode()}
    path = workspace.bucket_file(bucket, "blocks")
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        for name, (offset, size, checksum) in block["members"].items():
            file.seek(offset)
            sample[name] = file.read(size)
            if zlib.crc32(sample[name]) != checksum:
                workspace.bucket_file(bucket, "json").unlink()
                raise UserError(f"The intermediate file {path} is damaged. Run the command again to remake it.")
    buffer = io.BytesIO()
    with TarWriter(buffer, encoder=False, mtime=0) as writer:
        writer.write(sample)
        size = writer.tarstream.offset
    return buffer.getvalue()[:size]


def _tar_bytes(located: Located) -> int:
    return int(sum(member[1] + _MEMBER_OVERHEAD for member in located[1]["members"].values())) + _MEMBER_OVERHEAD


def _write_shard(workspace: Workspace, members: list[Located], path: Path) -> Json:
    """A tar that an earlier attempt has finished is kept."""
    report = workspace.built / f"{path.name}.json"
    with suppress(FileNotFoundError, ValueError):
        if (shard := dict(json.loads(report.read_bytes())))["bytes"] == path.stat().st_size:
            return shard
    report.unlink(missing_ok=True)
    rows: list[list[int]] = []
    with replacing(path) as tmp_path, tmp_path.open("wb") as file:
        for bucket, block in members:
            data = _sample_bytes(workspace, bucket, block, f"{path.stem}-{len(rows):06d}")
            rows.append([file.tell(), file.write(data), block["pairs"], block["tokens"], zlib.crc32(data)])
        file.write(bytes(_END_MARKER))
    shard = {"name": path.name, "bytes": path.stat().st_size, "sha256": sha256_of(path), "blocks": rows}
    write_json(report, shard, indent=None)
    return shard


def _write_split(workspace: Workspace, split: str, blocks: list[Located], folder: Path) -> Json:
    order = np.random.default_rng(workspace.config.seed).permutation(len(blocks))
    groups = groups_within((blocks[i] for i in order), _tar_bytes, workspace.config.shard_size * 1e6 - _END_MARKER)
    shards = []
    with ProgressBar(f"Writing {split} blocks", len(blocks)) as bar:
        for number, members in enumerate(groups):
            shards.append(retrying(partial(_write_shard, workspace, members, folder / f"{split}-{number:06d}.tar")))
            bar.advance(len(members))
    return {**{key: sum(block[key] for _, block in blocks) for key in ("pairs", "tokens")}, "shards": shards}


def merge(workspace: Workspace, folder: Path) -> None:
    """Write the sealed shard set into `folder`, which may hold the tars of an earlier attempt at this plan."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if path.suffix != ".tar":
            remove(path)
    plan = workspace.plan
    source_stats: dict[str, ReadStats] = defaultdict(ReadStats)
    for part, inputs in plan.parts.items():
        source_stats[inputs[0].source].add(ReadStats.from_json(workspace.part_report(part)))
    blocks: dict[str, list[Located]] = {"train": [], "valid": []}
    counts, lengths = Counter[str](), np.zeros(workspace.config.max_tokens + 1, np.int64)
    for bucket in plan.buckets:
        report = workspace.bucket_report(bucket)
        source_stats[bucket.source].add(ReadStats.from_json(report["tally"]))
        counts.update(report["counts"])
        lengths += report["lengths"]
        for block in report["blocks"]:
            blocks[block["split"]].append((bucket, block))
    if not blocks["train"]:
        raise _no_pairs(workspace, source_stats)

    tokenizer = TextTokenizer.read(workspace.tokenizer)
    tokenizer.save(folder / "tokenizer")
    units = {item.source: READERS[item.format].unit for item in plan.inputs}
    manifest = {
        "kind": "conversation" if counts["conversation_pairs"] >= counts["prose_pairs"] else "prose",
        "max_tokens": workspace.config.max_tokens,
        "tokenizer": {name: sha256_of(folder / "tokenizer" / name) for name in FILES},
        "sources": {name: {"unit": units[name], **stats.to_json()} for name, stats in source_stats.items()},
        "counts": dict(sorted(counts.items())),
        "pairs_by_length": lengths.tolist(),
        **plan.description,
        **{split: _write_split(workspace, split, located, folder) for split, located in blocks.items()},
    }
    SHARDS.seal(folder, manifest, indent=None)


def _no_pairs(workspace: Workspace, source_stats: dict[str, ReadStats]) -> UserError:
    inputs = workspace.plan.inputs
    skipped = sum((stats.skipped for stats in source_stats.values()), Counter[str]())
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in skipped.most_common()) or "no records"
    others = f" and {len(inputs) - 1} more files" if len(inputs) > 1 else ""
    return UserError(
        f"No pair could be made from {inputs[0].path}{others}, read as {inputs[0].format} ({reasons}). "
        "A document needs two words and a conversation two turns. Check the filters, and --format."
    )
