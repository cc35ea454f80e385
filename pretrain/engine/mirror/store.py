"""The copy has the layout of a run's folder, and a manifest of the files that polyenc wrote there."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError
from polyenc_core.storage import FolderKind, Json
from polyenc_core.urls import redact
from shards.object_stores import ObjectStore, file_system, uses_fsspec

MIRROR = FolderKind("polyenc-mirror", "mirror.json", "copy of a run")
_CHUNK_BYTES = 2**24


class WrongPlace(UserError):
    """The store works, and the URL is not for this run."""


@dataclass
class Manifest:
    run_id: str
    # The size and SHA-256 of each file that has arrived. A folder's description is added only with all of its files.
    files: Json = field(default_factory=dict)
    # The checksums of uploads that have begun, and may or may not have arrived.
    pending: dict[str, list[str]] = field(default_factory=dict)

    def checksums(self, name: str) -> list[str]:
        return [*self.files.get(name, [])[1:], *self.pending.get(name, [])]

    @property
    def steps(self) -> list[int]:
        found = (re.fullmatch(r"checkpoints/step-(\d+)/checkpoint\.json", name) for name in self.files)
        return sorted(int(match[1]) for match in found if match)

    def encoded(self) -> bytes:
        return json.dumps({"format": MIRROR.name, "format_version": MIRROR.version, **asdict(self)}).encode()


def check_url(url: str, flag: str) -> None:
    """It needs no network."""
    if re.search(r"[@?#]", url):  # Not shown: a key with a slash in it would get past `redact`.
        raise UserError(
            f"{flag} takes no URL with @, ? or #, since a run stores it. Give keys in the store's variables, such as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    example = "Give an object store's URL, such as s3://BUCKET/PATH or gcs://BUCKET/PATH."
    from fsspec import available_protocols

    if not (uses_fsspec(url) and re.fullmatch(r"\w+://[\w.-]+(/(?!\.\.?(/|$))[^/*\[]+)*/?", url)):
        raise UserError(f"{flag} cannot be {redact(url)}. {example}")
    if url.partition(":")[0] not in available_protocols():
        raise UserError(f"The scheme of {flag} {url} is unknown. {example}")
    file_system(url)  # Names the extra that is missing.


class MirrorStore(ObjectStore):
    def __init__(self, url: str, on_progress: Callable[[], object] = lambda: None) -> None:
        super().__init__(url)
        self.url, self._on_progress = url.rstrip("/"), on_progress

    def sizes(self) -> dict[str, int]:
        """At any depth, and without the empty objects that some tools make for folders."""
        self._on_progress()

        def listing(system: Any, path: str) -> dict[str, int]:
            found = system.find(path, detail=True).items()
            return {name.removeprefix(f"{path}/"): about["size"] for name, about in found if not name.endswith("/")}

        return self._call("list", "", listing, {})

    def upload(self, file: Path, name: str) -> None:
        from fsspec import Callback

        callback = Callback(hooks={"progress": lambda *_: self._on_progress()})
        self._call("write", name, lambda system, path: system.put_file(str(file), path, callback=callback))

    def sha256(self, name: str, save_as: Path | None = None) -> str:
        def digest(system: Any, path: str) -> str:
            result = hashlib.sha256()
            with system.open(path, cache_type="none") as file, (save_as or Path(os.devnull)).open("wb") as saved:
                while chunk := file.read(_CHUNK_BYTES):
                    result.update(chunk)
                    saved.write(chunk)
                    self._on_progress()
            return result.hexdigest()

        return self._call("fetch", name, digest)

    def manifest(self) -> Manifest | None:
        if (content := self.read(MIRROR.marker)) is None:
            return None
        try:
            stored = MIRROR.parse(content, self.url)
        except UserError as error:
            raise WrongPlace(str(error)) from None
        return Manifest(stored["run_id"], stored["files"], stored["pending"])

    def manifest_of(self, run_id: str) -> Manifest | None:
        """None if the URL is free."""
        manifest, cure = self.manifest(), "Give --mirror another URL, or delete what is there"
        if manifest and manifest.run_id != run_id:
            raise WrongPlace(f"{self.url} holds the copy of another run, which even --overwrite leaves alone. {cure}.")
        if not manifest and (names := self.sizes()):
            raise WrongPlace(f"{self.url} holds {min(names)}, and a copy needs a URL to itself. {cure}.")
        return manifest

    def check_bucket(self) -> None:
        bucket = "/".join(self.url.split("/")[:3])
        system, path = file_system(bucket)
        with suppress(PermissionError):  # A key may be limited to a path.
            try:
                system.info(path)
            except FileNotFoundError:
                raise WrongPlace(f"The bucket {bucket} does not exist. Check --mirror, or create it.") from None

    def claim(self, run_id: str) -> Manifest:
        if manifest := self.manifest_of(run_id):
            return manifest
        empty = Manifest(run_id).encoded()
        with suppress(UserError):  # Of two runs only one can create it. Not every server can tell them apart.
            self._call("write", MIRROR.marker, lambda system, path: system.pipe_file(path, empty, mode="create"))
        if not self.manifest_of(run_id):
            self.write(MIRROR.marker, empty)
        return Manifest(run_id)

    def save(self, manifest: Manifest) -> None:
        self.manifest_of(manifest.run_id)
        self.write(MIRROR.marker, manifest.encoded())
