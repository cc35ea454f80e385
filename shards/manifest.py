"""What a shard set's manifest must hold. It may be a stranger's, so nothing in it is used before it is checked."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from polyenc_core.arrays import Ints
from polyenc_core.storage import Json
from shards.tokenizer import FILES

MAX_PAIR_TOKENS = 16_384
MAX_BLOCK_BYTES = 32 * 2**20
# The columns of a block index.
OFFSET, SIZE, PAIRS, TOKENS, CRC32 = range(5)
_Count = Annotated[int, Field(ge=0, lt=2**56)]
# Names and checksums end up in paths and URLs.
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class Shard(_Checked):
    name: str = Field(pattern=r"^[a-z]+-[0-9]+\.tar$")
    bytes: _Count
    sha256: _Sha256
    pairs: _Count
    tokens: _Count
    block_count: _Count
    # Of its block index. Version 1 has no such file.
    index_sha256: _Sha256 | None


class _Totals(_Checked):
    pairs: _Count
    tokens: _Count
    shards: list[Shard]


class _Source(_Checked):
    unit: str
    read: _Count
    kept: _Count
    skipped: dict[str, _Count]
    bad_lines: list[str]


class _Input(_Checked):
    name: str
    fingerprint: str


class _Manifest(_Checked):
    kind: Literal["prose", "conversation"]
    max_tokens: int = Field(ge=16, le=MAX_PAIR_TOKENS)
    tokenizer: dict[str, _Sha256]
    sources: dict[str, _Source]
    counts: dict[str, _Count]
    pairs_by_length: list[_Count] = Field(min_length=1)
    inputs: list[_Input]
    settings: dict[str, Any]
    train: _Totals
    valid: _Totals


class Split:
    """The shards of the training or validation data. Their blocks are numbered through, shard by shard."""

    def __init__(self, shards: list[Shard], read_index: Callable[[Shard], Ints]) -> None:
        self.shards, self.read_index = shards, read_index
        # Of each shard.
        self.tokens = np.array([shard.tokens for shard in shards], np.int64)
        self.first_blocks = np.cumsum([0, *(shard.block_count for shard in shards)])

    def shard_of(self, block: int) -> int:
        return int(self.first_blocks.searchsorted(block, "right")) - 1


def _as_table(rows: Any) -> Ints:
    try:
        return np.array(rows, np.int64).reshape(len(rows), 5)
    except (TypeError, OverflowError):
        raise ValueError("a shard's list of blocks is malformed") from None


def totals_of(rows: Any) -> Json:
    """What the manifest says about a shard's blocks."""
    table = _as_table(rows)
    return {"pairs": int(table[:, PAIRS].sum()), "tokens": int(table[:, TOKENS].sum()), "block_count": len(table)}


def checked_index(rows: Any, shard: Shard) -> Ints:
    table = _as_table(rows)
    offsets, sizes, pairs, tokens, _ = table.T
    if (table < 0).any() or (sizes > np.minimum(MAX_BLOCK_BYTES, shard.bytes - offsets)).any():
        raise ValueError("a block lies outside its shard, or is larger than the limit")
    if not ((pairs > 0) & (pairs < tokens) & (tokens < 2**36)).all():
        raise ValueError("a block has impossible counts")
    if (pairs.sum(), tokens.sum(), len(table)) != (shard.pairs, shard.tokens, shard.block_count):
        raise ValueError("its blocks do not add up to the shard's totals")
    return table


def _with_shard_totals(split: Json) -> Json:
    """Version 1 lists every block in the manifest, and no shard's totals."""
    shards = [{**shard, **totals_of(shard["blocks"]), "index_sha256": None} for shard in split["shards"]]
    return {**split, "shards": shards}


def checked_shards(manifest: Json) -> tuple[dict[str, list[Shard]], dict[Shard, Ints]]:
    """Each split's shards, and the block indexes that stand in the manifest.

    Raises `ValueError`, with the reason, for anything that polyenc would not have written.
    """
    is_inline = manifest["format_version"] == 1
    try:
        if is_inline:
            manifest = {**manifest, **{name: _with_shard_totals(manifest[name]) for name in ("train", "valid")}}
        checked = _Manifest.model_validate(manifest)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (KeyError, TypeError):
        raise ValueError("a shard's list of blocks is malformed") from None
    if not checked.train.pairs or checked.tokenizer.keys() != set(FILES):
        raise ValueError("it lists no pairs, or no tokenizer")
    splits, indexes = {"train": checked.train, "valid": checked.valid}, {}
    for name, split in splits.items():
        for shard, described in zip(split.shards, manifest[name]["shards"], strict=True):
            if is_inline:
                indexes[shard] = checked_index(described["blocks"], shard)
            elif not (shard.index_sha256 and 0 < shard.block_count <= shard.pairs < shard.tokens):
                raise ValueError(f"{shard.name} has impossible counts, or no block index")
        if (sum(s.pairs for s in split.shards), sum(s.tokens for s in split.shards)) != (split.pairs, split.tokens):
            raise ValueError("its shards do not add up to its totals")
    return {name: split.shards for name, split in splits.items()}, indexes
