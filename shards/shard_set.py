"""A finished shard set, in a folder or at a URL."""

import hashlib
import io
import json
import os
import tarfile
import zlib
from collections import Counter
from functools import cached_property, partial
from pathlib import Path

from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError, first_line, reading
from polyenc_core.fingerprints import fingerprint
from polyenc_core.retries import retrying
from polyenc_core.urls import HIDDEN, is_url, redact
from shards.blocks import Block
from shards.formats import SHARDS, index_name
from shards.manifest import Shard, Split, checked_index, checked_shards
from shards.remote import SMALL_FILE_BYTES, ShardCache, fetch_small, join_url, shown_url
from shards.tokenizer import FILES, TextTokenizer

# About 35 kB each.
_CACHED_INDEXES = 1024


def _is_whole_json(content: bytes) -> bool:
    """A server that gives no length can stop early unnoticed."""
    try:
        return bool(json.loads(content))
    except (ValueError, RecursionError):
        return False


def _check_plain(data: bytes, shard: Shard) -> None:
    """webdataset would unpack a compressed or sparse member, to any size."""
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        if not data.startswith(shard.name.partition("-")[0].encode()) or any(member.issparse() for member in tar):
            raise ValueError("it is no stretch of a plain tar")


class ShardSet:
    def __init__(self, location: str, cache: ShardCache | None = None) -> None:
        if is_url(location) and HIDDEN in location:
            raise UserError(f"{location} has {HIDDEN} where its secrets were left out. Give the whole URL with --data.")
        # Only `location` may be printed or stored.
        self._address, self.location = location, redact(location)
        self._cache = (cache or ShardCache()) if is_url(location) else None
        if self._cache is None:
            self.manifest = SHARDS.read(Path(location))
        else:
            content = fetch_small(join_url(location, SHARDS.marker), _is_whole_json)
            self.manifest = SHARDS.parse(content, self.location)
        try:
            shards, self._indexes = checked_shards(self.manifest)
        except ValueError as error:
            raise self._damaged(SHARDS.marker, f"is damaged ({first_line(error)})") from None
        self.splits = {name: Split(listed, self._index) for name, listed in shards.items()}
        self.shards = [shard for split in self.splits.values() for shard in split.shards]
        self.kind: str = self.manifest["kind"]
        self.max_tokens: int = self.manifest["max_tokens"]
        self._tokenizer_checksums: dict[str, str] = self.manifest["tokenizer"]

    def _damaged(self, name: str, what: str) -> UserError:
        return UserError(
            f"{shown_url(join_url(self._address, name))} {what}. Copy it again, or rebuild the set with --overwrite."
        )

    @cached_property
    def fingerprint(self) -> str:
        checksums = [shard.sha256 for shard in self.shards]
        return fingerprint([checksums, self.max_tokens, self._tokenizer_checksums[FILES[0]]])

    @property
    def text_tokens(self) -> int:
        """Of training. A text counts once, though it is a label in one pair and context in the next ones."""
        counts, train, valid = self.manifest["counts"], *(self.manifest[name]["tokens"] for name in ("train", "valid"))
        of_older_set = counts.get("text_tokens", train + valid) * train // (train + valid)
        return int(max(1, min(train, counts.get("train_text_tokens", of_older_set))))

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        files = {name: self._small_file(f"tokenizer/{name}", self._tokenizer_checksums[name]) for name in FILES}
        tokenizer = TextTokenizer(files, self.location)
        if tokenizer.mask_id is None or tokenizer.special_tokens.pair_specials > self.max_tokens // 2:
            raise self._damaged(f"tokenizer/{FILES[0]}", "has no mask token, or leaves no room for text")
        return tokenizer

    def _small_file(self, name: str, sha256: str, is_patient: bool = False) -> bytes:
        def is_right(content: bytes) -> bool:
            return hashlib.sha256(content).hexdigest() == sha256

        if self._cache is not None:
            return fetch_small(join_url(self._address, name), is_right, is_patient)

        def read() -> bytes:
            with self._open_local(name) as file:
                return file.read(min(os.fstat(file.fileno()).st_size, SMALL_FILE_BYTES))

        content = retrying(read)
        if not is_right(content):
            raise self._damaged(name, "is not the file that the shards were made with")
        return content

    def _index(self, shard: Shard) -> Ints:
        """A shard's blocks, a row each. They are read on demand: a trillion tokens have 15 million."""
        if (index := self._indexes.get(shard)) is None:
            name = index_name(shard.name)
            content = self._small_file(name, str(shard.index_sha256), is_patient=True)
            try:
                index = checked_index(json.loads(content), shard)
            except (ValueError, RecursionError) as error:
                raise self._damaged(name, f"is damaged ({first_line(error)})") from None
            if len(self._indexes) >= _CACHED_INDEXES:
                del self._indexes[next(iter(self._indexes))]
            self._indexes[shard] = index
        return index

    @property
    def skipped(self) -> dict[str, int]:
        return dict(sum((Counter(source["skipped"]) for source in self.manifest["sources"].values()), Counter[str]()))

    def _open_local(self, name: str) -> io.BufferedReader:
        path = Path(self._address) / name
        try:
            if not path.is_file():  # Opening a pipe would hang.
                raise self._damaged(name, "is missing")
            return path.open("rb")
        except OSError as error:
            raise self._damaged(name, f"cannot be read ({error.strerror})") from None

    def _open(self, shard: Shard) -> io.BufferedReader:
        if self._cache is not None:
            return self._cache.open(join_url(self._address, shard.name), shard.bytes, shard.sha256)
        file = self._open_local(shard.name)
        if (size := os.fstat(file.fileno()).st_size) != shard.bytes:
            file.close()
            raise self._damaged(shard.name, f"is damaged: it has {size:,} bytes instead of {shard.bytes:,}")
        return file

    def cache_fraction(self, split_name: str, shards: int) -> float:
        """How much of the cache that many shards may fill. A local set needs none."""
        sizes = sorted((shard.bytes for shard in self.splits[split_name].shards), reverse=True)
        return sum(sizes[:shards]) / self._cache.limit if self._cache else 0.0

    def prefetch(self, shard: Shard) -> None:
        if self._cache is not None:
            self._cache.prefetch(join_url(self._address, shard.name), shard.bytes, shard.sha256)

    def check_present(self) -> None:
        """Refuse a local set with a shard missing or of the wrong size. Remote shards are checked as they arrive."""
        for shard in self.shards if self._cache is None else ():
            retrying(partial(self._open, shard)).close()
            if shard.index_sha256:
                retrying(partial(self._open_local, index_name(shard.name))).close()

    def verify(self) -> None:
        """Read every byte, and compare the checksums."""
        _ = self.tokenizer
        for shard in self.shards:
            self._index(shard)
            if self._cache is not None:
                self._cache.forget(shard.sha256)  # The server's copy is the one in question.
            if retrying(partial(self._checksum, shard)) != shard.sha256:
                raise self._damaged(shard.name, "is damaged: its checksum differs from the manifest's")

    def _checksum(self, shard: Shard) -> str:
        with self._open(shard) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _read_range(self, shard: Shard, offset: int, size: int, checksum: int) -> bytes:
        def read() -> bytes:
            # Each attempt opens the file again, which is what cures a stale NFS handle.
            with reading(Path(shown_url(join_url(self._address, shard.name)))), self._open(shard) as file:
                file.seek(offset)
                return file.read(size)

        for _ in range(2):  # A cached copy can go bad.
            if zlib.crc32(data := retrying(read)) == checksum:
                return data
            if self._cache is not None:
                self._cache.forget(shard.sha256)
        raise self._damaged(shard.name, f"is damaged near byte {offset:,}")

    def read_block(self, split_name: str, number: int) -> Block:
        from webdataset.tariterators import group_by_keys, tar_file_expander

        split = self.splits[split_name]
        shard = split.shards[shard_number := split.shard_of(number)]
        offset, length, pairs, tokens, checksum = self._index(shard)[number - split.first_blocks[shard_number]]
        data = self._read_range(shard, offset, length, checksum)
        size, specials = self.tokenizer.size, self.tokenizer.special_tokens.pair_specials
        try:
            _check_plain(data, shard)
            members = tar_file_expander([{"url": shard.name, "stream": io.BytesIO(data)}])
            block = Block.from_sample(next(group_by_keys(members)))
            block.check(size, self.max_tokens - specials)
            lengths = block.pair_lengths(self.max_tokens - specials) + specials
            if (len(lengths), lengths.sum()) != (pairs, tokens):
                raise ValueError("its counts differ from the block index's")
        except Exception as error:  # tarfile, webdataset and NumPy's header parser raise many kinds.
            raise self._damaged(shard.name, f"has a malformed block at byte {offset:,} ({first_line(error)})") from None
        return block
