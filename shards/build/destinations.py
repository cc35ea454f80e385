"""Where a finished shard set goes: into a folder, or into an object store such as S3."""

import itertools
import json
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from polyenc_core.console import ProgressBar, warn
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint, sha256_of
from polyenc_core.storage import JOURNAL, check_target, publish
from polyenc_core.urls import is_url, local_path, redact
from polyenc_core.written_files import KEPT, Record, Written, parse_record
from shards.formats import SHARDS
from shards.object_stores import ObjectStore, uses_fsspec
from shards.tokenizer import FILES

_UPLOADS_AT_ONCE = 4


def local_folder(out: str | Path) -> Path:
    """The path beside which a build keeps its work and its logs. For a URL, that is in the current folder."""
    if isinstance(out, Path) or not uses_fsspec(out):
        return local_path(out)
    url = redact(out).rstrip("/")
    return Path(re.sub(r"[^\w.-]+", "_", url.rpartition("/")[2])[:60] + f"-{fingerprint(url)[:8]}")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.location = path, str(path)

    def check(self) -> None:
        check_target(self.path, SHARDS)

    def is_finished(self) -> bool:
        return SHARDS.is_at(self.path)

    def finished_at(self) -> float:
        return (self.path / SHARDS.marker).stat().st_mtime

    def try_writing(self) -> None:
        """`check` has seen the permissions."""

    def publish(self, prepared: Path, receipts: Path) -> None:
        publish(prepared, self.path, SHARDS)


class Remote:
    """An object store cannot rename a folder. The set appears whole because its manifest comes last."""

    def __init__(self, url: str) -> None:
        self.path, self.location, self._store = local_folder(url), url, ObjectStore(url)

    def check(self) -> None:
        check_target(self.path, SHARDS)
        record = self._written()
        ours = rf"(train|valid)-\d+\.tar|blocks/(train|valid)-\d+\.json|tokenizer/({'|'.join(FILES)})"
        if foreign := sorted(name for name in self._store.sizes() if re.fullmatch(ours, name) and name not in record):
            raise UserError(
                f"{redact(self.location)} holds {foreign[0]}, which polyenc did not write and will not replace. "
                "Choose another --out."
            )

    def is_finished(self) -> bool:
        return self._store.read(SHARDS.marker) is not None

    def finished_at(self) -> float:
        return self._store.modified(SHARDS.marker)

    def try_writing(self) -> None:
        """A key that may only read, or a server that alters uploads, should not show after hours of work."""
        name, content = f"{JOURNAL}.trial", bytes(range(256))
        self._store.write(name, content)
        stored = self._store.read(name)
        self._store.remove(name)
        if stored != content:
            raise self._altered("a trial file")

    def _altered(self, name: str) -> UserError:
        return UserError(
            f"The server of {redact(self.location)} alters uploads: {name} came back with other bytes. Any work so far "
            "is kept. Look for a proxy that rewrites files; an older S3 server may need "
            "AWS_REQUEST_CHECKSUM_CALCULATION=when_required. Then run the command again."
        )

    def _written(self) -> Record:
        moving = json.loads(self._store.read(JOURNAL) or "[]")
        if "tokenizer" in moving:  # As an earlier release listed it.
            moving += [f"tokenizer/{name}" for name in FILES]
        record = dict.fromkeys(moving, Written())
        if (manifest := self._store.read(SHARDS.marker)) is not None:
            record |= parse_record(SHARDS.checksums(SHARDS.parse(manifest, redact(self.location))))
        return record

    def _keep_changed(self, name: str, entry: Written, there: Collection[str]) -> None:
        if name in there and entry.sha256 and self._store.sha256(name) != entry.sha256:
            names = (f"{name}{KEPT}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
            self._store.rename(name, kept := next(free for free in names if free not in there))
            warn(f"{name} may hold your own work, so it is kept as {redact(self.location)}/{kept}.")

    def _upload(self, file: Path, name: str, sha256: str | None) -> None:
        """It is read back, since the local copy is deleted afterwards."""
        self._store.upload(file, name)
        if self._store.sha256(name) != sha256:
            self._store.remove(name)
            raise self._altered(name)

    def publish(self, prepared: Path, receipts: Path) -> None:
        """`receipts` gets a file for each upload, which need then not be repeated."""
        self.check()
        store, old, new = self._store, self._written(), SHARDS.written(prepared)
        del new[SHARDS.marker]
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            list(pool.map(self._keep_changed, old, old.values(), itertools.repeat(store.sizes())))
        store.write(JOURNAL, json.dumps(sorted({*old, *new})).encode())
        store.remove(SHARDS.marker)
        there = store.sizes()

        def upload(name: str) -> None:
            receipt = receipts / f"uploaded-{name.replace('/', '-')}.json"
            if not receipt.exists() or there.get(name) != new[name].size:
                self._upload(prepared / name, name, new[name].sha256)
                receipt.touch()

        with ProgressBar("Uploading", len(new)) as bar, ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            for _ in pool.map(upload, new):
                bar.advance()
        for name in (there.keys() & old.keys()) - new.keys():
            store.remove(name)
        self._upload(prepared / SHARDS.marker, SHARDS.marker, sha256_of(prepared / SHARDS.marker))
        store.remove(JOURNAL)


def destination(out: str | Path) -> Folder | Remote:
    if isinstance(out, Path) or not is_url(out) or out.startswith("file:"):
        return Folder(local_path(out))
    if not uses_fsspec(out):
        raise UserError(f"Shards cannot be written to {redact(out)}. Give a folder, or a URL such as s3:// or gcs://.")
    return Remote(out)
