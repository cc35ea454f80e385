"""Where a finished shard set goes: into a folder, or into an object store such as S3."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from polyenc_core.console import ProgressBar
from polyenc_core.errors import UserError
from polyenc_core.storage import check_target, fingerprint, is_plain_name, publish
from polyenc_core.urls import is_url, local_path, redact
from shards.formats import SHARDS
from shards.object_stores import ObjectStore, uses_fsspec

_UPLOADS_AT_ONCE = 4
# While the manifest is absent, this lists the files that are polyenc's.
_JOURNAL = ".polyenc-replacing"


def stand_in(out: str | Path) -> Path:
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
        self.path, self.location, self._store = stand_in(url), url, ObjectStore(url)

    def check(self) -> None:
        check_target(self.path, SHARDS)
        own = self._own_names()
        taken = (name for name in self._store.sizes() if re.match(r"(train|valid)-\d+\.tar$|tokenizer/", name))
        if foreign := sorted(name for name in taken if name.partition("/")[0] not in own):
            raise UserError(
                f"{redact(self.location)} holds {foreign[0]}, which polyenc did not write and will not replace. "
                "Choose another --out."
            )

    def is_finished(self) -> bool:
        return self._store.read(SHARDS.marker) is not None

    def finished_at(self) -> float:
        return self._store.modified(SHARDS.marker)

    def try_writing(self) -> None:
        """A key that may only read should not show after hours of work."""
        self._store.write(f"{_JOURNAL}.trial", b"")
        self._store.remove(f"{_JOURNAL}.trial")

    def _own_names(self) -> set[str]:
        names = json.loads(self._store.read(_JOURNAL) or "[]")
        if (manifest := self._store.read(SHARDS.marker)) is not None:
            names += SHARDS.parse(manifest, redact(self.location)).get("files", [])
        return set(filter(is_plain_name, names))

    def publish(self, prepared: Path, receipts: Path) -> None:
        """`receipts` gets a file for each upload, which need then not be repeated."""
        self.check()
        store, own = self._store, self._own_names()
        files = {path.relative_to(prepared).as_posix(): path for path in sorted(prepared.rglob("*")) if path.is_file()}
        manifest = files.pop(SHARDS.marker)
        store.write(_JOURNAL, json.dumps(sorted(own | {name.partition("/")[0] for name in files})).encode())
        store.remove(SHARDS.marker)
        there = store.sizes()

        def upload(name: str) -> None:
            receipt = receipts / f"uploaded-{name.replace('/', '-')}.json"
            if not receipt.exists() or there.get(name) != files[name].stat().st_size:
                store.upload(files[name], name)
                receipt.touch()

        with ProgressBar("Uploading", len(files)) as bar, ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            for _ in pool.map(upload, files):
                bar.advance()
        for name in there.keys() - files.keys():
            if name.partition("/")[0] in own:
                store.remove(name)
        store.upload(manifest, SHARDS.marker)
        store.remove(_JOURNAL)


def destination(out: str | Path) -> Folder | Remote:
    if isinstance(out, Path) or not is_url(out) or out.startswith("file:"):
        return Folder(local_path(out))
    if not uses_fsspec(out):
        raise UserError(f"Shards cannot be written to {redact(out)}. Give a folder, or a URL such as s3:// or gcs://.")
    return Remote(out)
