"""`--from URL`: a run's copy, as the parent of a branch."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, writing
from polyenc_core.storage import remove
from polyenc_core.urls import is_url
from polyenc_core.written_files import parse_record
from pretrain.engine.mirror.store import MIRROR, Manifest, MirrorStore, check_url
from pretrain.engine.saving.checkpoints import Checkpoints
from pretrain.engine.saving.run_files import recorded_files
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import RUN


class _StoredCheckpoints(Checkpoints):
    def __init__(self, folder: Path, url: str, steps: list[int], last_step: int | None) -> None:
        super().__init__(folder)
        self._url, self._steps, self._last_step = url, steps, last_step

    def whole_step(self, step: int | None, flag: str) -> int:
        """By the manifest. The checksums are compared as the files are fetched."""
        if not self._steps:
            raise UserError(f"{self._url} has no whole checkpoint yet. Wait until its run has copied a milestone.")
        if step is not None and step not in self._steps:
            raise UserError(
                f"{self._url} has no whole checkpoint at step {step}. "
                f"Its checkpoints are at steps {', '.join(map(str, self._steps))}: choose one with {flag}."
            )
        if step is None and self._steps[-1] != self._last_step:
            warn(f"{self._url} does not have the end of its run. Its newest checkpoint is of step {self._steps[-1]:,}.")
        return self._steps[-1] if step is None else step


class _Copy(RunFolder):
    """Has the parent's description and blueprint in a local folder, which goes with this object."""

    def __init__(self, url: str, folder: Path) -> None:
        super().__init__(folder)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        check_url(url, "--from")
        self._store = MirrorStore(url)
        self._manifest = self._read_manifest()
        self.fetch([RUN.marker])
        blueprint = [name for name in recorded_files(folder) if name.startswith("blueprint/")]
        self.fetch([*blueprint, "config.yaml"])
        last_step = (self.description().get("finished") or {}).get("step")
        self.checkpoints = _StoredCheckpoints(self.checkpoints.folder, url, self._manifest.steps, last_step)

    @property
    def location(self) -> str:
        return self._store.url

    def _read_manifest(self) -> Manifest:
        if not (manifest := self._store.manifest()):
            raise UserError(f"{self.location} has no {MIRROR.marker}. Give the URL that the run had as --mirror.")
        return manifest

    def names(self, *prefixes: str) -> list[str]:
        return [name for name in parse_record(self._manifest.files) if name.startswith(prefixes)]

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._manifest.files:
                raise UserError(f"{self.location} has no {name} yet. Complete it with the command of its run.")
            with writing(path := self.path / name):
                path.parent.mkdir(parents=True, exist_ok=True)
            checksum = self._store.sha256(name, save_as=path)
            # A parent that still runs may have replaced the file since the manifest was read.
            if checksum not in self._manifest.checksums(name) and checksum not in self._read_manifest().checksums(name):
                raise UserError(
                    f"{self.location}/{name} does not match its checksum. Restore it, or choose another --from-step."
                )


def open_parent(location: str | Path) -> RunFolder:
    """Enough of it to plan a branch."""
    if not is_url(str(location)):
        return RunFolder(Path(location))
    return _Copy(str(location), Path(tempfile.mkdtemp(prefix="polyenc-parent-")))


def named_parent(location: str | Path | None, branch: RunFolder) -> RunFolder | None:
    """None also for the copy that `branch` has started from, so that it resumes without the store."""
    origins = [ancestor["run"] for ancestor in (branch.earlier() or {}).get("lineage", [])[-1:]]
    is_origin = isinstance(location, str) and location.rstrip("/") in origins
    return open_parent(location) if location and not is_origin else None


def path_or_url(text: str) -> str | Path:
    return text if is_url(text) else Path(text)


def fetch_parent(location: str, step: int, branch: RunFolder) -> RunFolder:
    """With its logs and a checkpoint, on the branch's disk. After a kill, the next start removes them."""
    if not is_url(location):
        return RunFolder(Path(location))
    log(f"Fetching step {step:,} of {location}.")
    with writing(folder := branch.checkpoints.folder / ".step-parent.partial"):
        remove(folder)
    parent = _Copy(location, folder)
    if step:
        parent.checkpoints.whole_step(step, "--from-step")
        parent.fetch(parent.names(f"checkpoints/step-{step}/", parent.metrics.name, parent.validation.name))
    return parent
