"""What a shard set's manifest must hold. It may be a stranger's, so nothing in it is used before it is checked."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from polyenc_core.arrays import Ints
from polyenc_core.storage import Json
from shards.tokenizer import FILES

MAX_PAIR_TOKENS = 16_384
MAX_BLOCK_BYTES = 32 * 2**20
_Count = Annotated[int, Field(ge=0, lt=2**56)]
# Names and checksums end up in paths and URLs.
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class Shard(_Checked):
    name: str = Field(pattern=r"^[a-z]+-[0-9]+\.tar$")
    bytes: _Count
    sha256: _Sha256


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


@dataclass(frozen=True)
class Split:
    """The blocks of the training or validation data, a row each, shard by shard."""

    shards: list[Shard]
    shard_of: Ints
    offsets: Ints
    sizes: Ints
    pairs: Ints
    tokens: Ints
    checksums: Ints


def _split(totals: _Totals, described: Json) -> Split:
    rows = [[number, *block] for number, shard in enumerate(described["shards"]) for block in shard["blocks"]]
    table = np.array(rows, np.int64).reshape(len(rows), 6)
    split = Split(totals.shards, *table.T)
    shard_sizes = np.array([shard.bytes for shard in totals.shards], np.int64)[split.shard_of]
    if (table < 0).any() or (split.sizes > np.minimum(MAX_BLOCK_BYTES, shard_sizes - split.offsets)).any():
        raise ValueError("a block lies outside its shard, or is larger than the limit")
    if not ((split.pairs > 0) & (split.pairs < split.tokens) & (split.tokens < 2**36)).all():
        raise ValueError("a block has impossible counts")
    if (split.pairs.sum(), split.tokens.sum()) != (totals.pairs, totals.tokens):
        raise ValueError("its blocks do not add up to its totals")
    return split


def checked_splits(manifest: Json) -> dict[str, Split]:
    """Raises `ValueError`, with the reason, for anything that polyenc would not have written."""
    try:
        checked = _Manifest.model_validate(manifest)
        if not checked.train.pairs or checked.tokenizer.keys() != set(FILES):
            raise ValueError("it lists no pairs, or no tokenizer")
        return {"train": _split(checked.train, manifest["train"]), "valid": _split(checked.valid, manifest["valid"])}
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (KeyError, TypeError, OverflowError):
        raise ValueError("a shard's list of blocks is malformed") from None
