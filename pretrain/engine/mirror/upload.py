"""Bringing a copy up to date. It runs as a process, which takes no GIL from training and can be killed anywhere.

Each line of output is a sign of progress, and after a failure the last one says why.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from polyenc_core import retries
from polyenc_core.console import say
from polyenc_core.errors import EXIT_FAILED, RunFailed, TransientError, UserError, first_line
from polyenc_core.processes import die_with_parent
from polyenc_core.storage import Json
from polyenc_core.written_files import BY_NAME, Record, describe_files, parse_record
from pretrain.engine.mirror.store import MirrorStore, WrongPlace
from pretrain.engine.saving.checkpoints import shard_files
from pretrain.engine.saving.run_files import recorded_files
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import CHECKPOINT, ENCODER, RUN, RUN_LOGS

EXIT_LEFT_OUT = 3


class _LeftOut(UserError):
    """All else has been copied, so another attempt would gain nothing."""

    exit_code = EXIT_LEFT_OUT


def steps_to_copy(description: Json) -> list[int]:
    """Newest first."""
    last = [description["finished"]["step"]] if description.get("finished") else []
    return sorted({*description.get("kept_steps", []), *last}, reverse=True)


class _Upload:
    def __init__(self, run: RunFolder, store: MirrorStore) -> None:
        self.run, self.store = run, store
        self.manifest, self.sizes = store.claim(run.description()["id"]), store.sizes()
        self.left_out: list[str] = []

    def is_there(self, name: str, entry: list[object]) -> bool:
        is_recorded = self.manifest.files.get(name) == entry and name not in self.manifest.pending
        return is_recorded and self.sizes.get(name) == entry[0]

    def send(self, folder: Path, record: Record, marker: str = "") -> None:
        """In the record's order. `marker` makes a folder whole, so it stays behind if any other file does."""
        store, manifest, is_whole = self.store, self.manifest, True
        new: Json = {}
        for name, written in record.items():
            say()
            if self.is_there(name, [written.size, written.sha256]):
                continue
            if not written.matches(folder / name):
                self.left_out.append(name)
                is_whole = False
            elif is_whole or name != marker:
                new |= describe_files(folder, [name], record)
        new = {name: entry for name, entry in new.items() if not self.is_there(name, entry)}
        if not new:
            return
        found = {name: store.sha256(name) for name in new if name in self.sizes}
        if foreign := [name for name in found if found[name] not in manifest.checksums(name)]:
            raise WrongPlace(f"{store.url}/{foreign[0]} is not what polyenc wrote, so it stays. Move it away.")
        if marker in found and marker in new:  # A longer run's model replaces the earlier one.
            store.remove(marker)
            del found[marker]
        for name, (_, checksum) in new.items():
            manifest.pending[name] = [checksum, *([found[name]] if name in found else [])]
        store.save(manifest)
        for name, (_, checksum) in new.items():
            if found.get(name) != checksum:
                store.upload(folder / name, name)
                if store.sha256(name) != checksum:
                    store.remove(name)
                    raise RunFailed(f"{name} came back with other bytes. Look for a proxy that rewrites files.")
            del manifest.pending[name]
        manifest.files |= new
        store.save(manifest)

    def check_same_history(self, description: Json) -> None:
        """A duplicate of the run's folder has its id too, and so does one that has fallen back to an earlier step."""
        checkpoints = self.run.checkpoints
        for step in self.manifest.steps:
            name = f"checkpoints/step-{step}/{CHECKPOINT.marker}"
            differs = (
                checkpoints.content(step) and describe_files(self.run.path, [name])[name] != self.manifest.files[name]
            )
            if differs or step > (description["saved_step"] or 0):
                raise WrongPlace(
                    f"{self.store.url} holds a step {step:,} that is not this folder's. Give --mirror another URL."
                )

    def everything(self, snapshot: Path) -> None:
        run = self.run
        patterns = [RUN.marker, *(pattern for pattern in RUN_LOGS if not pattern.startswith("traces/"))]
        # These grow meanwhile. run.json is read first and sent last, so the logs reach every step that it names.
        names = [path.relative_to(run.path).as_posix() for pattern in patterns for path in run.path.glob(pattern)]
        for name in names:
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(run.path / name, snapshot / name)
        description = RUN.read(snapshot)
        self.check_same_history(description)
        self.send(run.path, recorded_files(run.path))
        self.send(snapshot, dict.fromkeys(reversed(names), BY_NAME))
        for step in steps_to_copy(description):
            folder = f"checkpoints/step-{step}"
            if content := run.checkpoints.content(step):
                self.send_folder(folder, parse_record(shard_files(content)), CHECKPOINT.marker)
            elif step and step not in self.manifest.steps:
                self.left_out.append(folder)
        if description.get("finished"):
            self.send_folder("model", ENCODER.written(run.model), ENCODER.marker)
        if self.left_out:
            raise _LeftOut(f"Left out, as changed or deleted since polyenc wrote it: {', '.join(self.left_out)}.")

    def send_folder(self, folder: str, record: Record, marker: str) -> None:
        record = {f"{folder}/{name}": written for name, written in {**record, marker: BY_NAME}.items()}
        self.send(self.run.path, record, f"{folder}/{marker}")


def main(parent: str, scratch: str, url: str, action: str, argument: str) -> int:
    """`check RUN_ID` only reads, and `copy RUN` writes."""
    die_with_parent(int(parent))
    retries.PAUSES = retries.PAUSES[:2]  # The caller tries again later.
    try:
        store = MirrorStore(url, say)
        if action == "check":
            store.check_bucket()
            store.manifest_of(argument)
        else:
            _Upload(RunFolder(Path(argument)), store).everything(Path(tempfile.mkdtemp(dir=scratch)))
    except Exception as error:  # Whatever it is, training goes on.
        say(error.problem if isinstance(error, TransientError) else first_line(error))
        return error.exit_code if isinstance(error, WrongPlace | _LeftOut) else EXIT_FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
