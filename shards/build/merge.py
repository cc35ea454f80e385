"""Merging: the blocks of all buckets are shuffled into tars, and the manifest is written."""

import hashlib
import io
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from polyenc_core.errors import UserError
from polyenc_core.fingerprints import sha256_of
from polyenc_core.storage import Json, remove, replacing, write_json
from shards.blocks import MEMBERS
from shards.build.plan import groups_within
from shards.build.pool import Worker, on_all_cores
from shards.build.workspace import Workspace
from shards.formats import SHARDS, index_name
from shards.manifest import totals_of
from shards.readers import READERS
from shards.text.read_stats import ReadStats
from shards.tokenizer import FILES, TextTokenizer

# Where a block's members lie, one after the other, in its bucket's file. A trillion tokens have 15 million blocks.
_BLOCK = np.dtype(
    [("bucket", "u4"), ("offset", "i8"), ("sizes", "u4", 4), ("checksums", "u4", 4), ("pairs", "u4"), ("tokens", "i8")]
)
_END_MARKER = 1024
_MEMBER_OVERHEAD = 1024  # A header, and at most this much padding again.


def _located(bucket: int, block: Json) -> tuple[Any, ...]:
    offsets, sizes, checksums = zip(*block["members"].values(), strict=True)
    return bucket, offsets[0], sizes, checksums, block["pairs"], block["tokens"]


def _sample_bytes(workspace: Workspace, block: np.void, key: str) -> bytes:
    """The block as a stretch of tar, without the archive's end marker."""
    from webdataset import TarWriter

    bucket = workspace.plan.buckets[block["bucket"]]
    sample: dict[str, Any] = {"__key__": key, "json": json.dumps({"source": bucket.source}).encode()}
    path = workspace.bucket_file(bucket, "blocks")
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        file.seek(block["offset"])
        for name, size, checksum in zip(MEMBERS, block["sizes"], block["checksums"], strict=True):
            sample[f"{name}.npy"] = content = file.read(size)
            if zlib.crc32(content) != checksum:
                workspace.bucket_file(bucket, "json").unlink(missing_ok=True)
                raise UserError(f"The intermediate file {path} is damaged. Run the command again to remake it.")
    buffer = io.BytesIO()
    with TarWriter(buffer, encoder=False, mtime=0) as writer:
        writer.write(sample)
        size = writer.tarstream.offset
    return buffer.getvalue()[:size]


def _report_of(workspace: Workspace, tar: Path) -> Path:
    return workspace.built / f"{tar.name}.json"


def _is_written(workspace: Workspace, tar: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return bool(json.loads(_report_of(workspace, tar).read_bytes())["bytes"] == tar.stat().st_size)
    return False


def _write_tar(worker: Worker, piece: tuple[Path, NDArray[np.void]]) -> None:
    (path, blocks), workspace = piece, worker.workspace
    _report_of(workspace, path).unlink(missing_ok=True)
    rows, digest = list[list[int]](), hashlib.sha256()
    with replacing(path) as tmp_path, tmp_path.open("wb") as file:
        for block in blocks:
            digest.update(data := _sample_bytes(workspace, block, f"{path.stem}-{len(rows):06d}"))
            rows.append([file.tell(), file.write(data), int(block["pairs"]), int(block["tokens"]), zlib.crc32(data)])
        file.write(bytes(_END_MARKER))
        digest.update(bytes(_END_MARKER))
    shard = {"name": path.name, "bytes": path.stat().st_size, "sha256": digest.hexdigest(), "blocks": rows}
    write_json(_report_of(workspace, path), shard, indent=None)


def describe_split(shards: Iterable[Json], folder: Path) -> Json:
    """A split's part of the manifest. Each shard's `blocks` go to an index of its own in `folder`."""
    described = []
    for shard in shards:
        rows, path = shard.pop("blocks"), folder / index_name(shard["name"])
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(orjson.dumps(rows))
        described.append({**shard, **totals_of(rows), "index_sha256": sha256_of(path)})
    return {**{key: sum(shard[key] for shard in described) for key in ("pairs", "tokens")}, "shards": described}


def _write_split(workspace: Workspace, split: str, by_bucket: list[NDArray[np.void]], folder: Path) -> Json:
    """The tars that an earlier attempt has finished are kept."""
    blocks = np.concatenate(by_bucket)
    by_bucket.clear()
    blocks = blocks[np.random.default_rng(workspace.config.seed).permutation(len(blocks))]
    sizes = blocks["sizes"].sum(1) + (len(MEMBERS) + 1) * _MEMBER_OVERHEAD
    counts = [len(group) for group in groups_within(sizes, int, workspace.config.shard_size * 1e6 - _END_MARKER)]
    paths = [folder / f"{split}-{number:06d}.tar" for number in range(len(counts))]
    pieces = zip(paths, np.split(blocks, np.cumsum(counts, dtype=int))[:-1], strict=True)
    unwritten = [piece for piece in pieces if not _is_written(workspace, piece[0])]
    on_all_cores(f"Writing {split} tars", _write_tar, workspace, unwritten)
    return describe_split((json.loads(_report_of(workspace, path).read_bytes()) for path in paths), folder)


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
    blocks: dict[str, list[NDArray[np.void]]] = {"train": [], "valid": []}
    counts, lengths = Counter[str](), np.zeros(workspace.config.max_tokens + 1, np.int64)
    for number, bucket in enumerate(plan.buckets):
        report = workspace.bucket_report(bucket)
        source_stats[bucket.source].add(ReadStats.from_json(report["tally"]))
        # A bucket that an earlier release built has only the count of both splits.
        counts.update({"train_text_tokens": report["counts"].get("text_tokens", 0), **report["counts"]})
        lengths += report["lengths"]
        for split, by_bucket in blocks.items():
            by_bucket.append(np.array([_located(number, b) for b in report["blocks"] if b["split"] == split], _BLOCK))
    if not any(map(len, blocks["train"])):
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
        **{split: _write_split(workspace, split, by_bucket, folder) for split, by_bucket in blocks.items()},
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
