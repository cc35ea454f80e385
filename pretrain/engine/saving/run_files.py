"""Which files of a run polyenc wrote, and making way for a new run without touching any other."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.storage import FolderKind, remove
from polyenc_core.written_files import (
    BY_NAME,
    KEPT,
    Record,
    files_in,
    free_name,
    keep,
    move,
    parse_record,
    present,
    record_from_names,
    remove_empty_folders,
    unchanged,
)
from pretrain.engine.saving.checkpoints import Checkpoints
from pretrain.formats import RUN, RUN_LOGS, RUN_RECORDED, RUN_SEALED, files_of_older_run

_MARKER = "polyenc.json"
RUN_NAMES = tuple(dict.fromkeys(name.split("/")[0] for name in (*RUN_SEALED, "checkpoints", *RUN_LOGS, *RUN_RECORDED)))
# A run takes one of these folders for whole if it exists, so it cannot stay behind with only a user's files.
_WHOLE_FOLDER = re.compile(r"blueprint(?=/)|checkpoints/step-\d+(?=/)|.+")


def check_not_of_a_run(out: Path) -> None:
    """A run's description would still speak of the model that it had written."""
    for path in (out.absolute(), out.resolve()):
        if path.name in RUN_NAMES and RUN.is_at(path.parent):
            raise UserError(f"{out} belongs to the run {path.parent}, which alone writes there. Choose another --out.")


def recorded_files(run: Path) -> Record:
    """The files that run.json lists."""
    description = RUN.read(run)
    if "files" in description:
        return parse_record(description["files"])
    return record_from_names(run, files_of_older_run(description), (run / RUN.marker).stat().st_mtime)


def _written(run: Path) -> Record:
    logs = (path.relative_to(run).as_posix() for pattern in RUN_LOGS for path in run.glob(pattern))
    checkpoints = Checkpoints(run / "checkpoints")
    kinds = ((name, FolderKind(kind, _MARKER, name)) for name in RUN_SEALED for kind in RUN_SEALED[name])
    parts = [(name, kind.written(run / name)) for name, kind in kinds]
    parts += [(f"checkpoints/{checkpoints.path(step).name}", checkpoints.written(step)) for step in checkpoints.steps()]
    inside = {f"{part}/{name}": entry for part, record in parts for name, entry in record.items()}
    return {**recorded_files(run), **dict.fromkeys(logs, BY_NAME), **inside}


def _outermost(name: str) -> str:
    found = _WHOLE_FOLDER.match(name)
    return found[0] if found else name


def in_the_way(run: Path) -> list[str]:
    """What must go before a new run starts here. A description comes after the files that it lists."""
    names = [*map(_outermost, present(run, {"blueprint": BY_NAME, **_written(run)}))]
    return list(dict.fromkeys(names + [name for name in RUN_NAMES if (run / name).is_symlink()]))


def check_replaceable(run: Path, inputs: Iterable[str]) -> None:
    """Refuse an --overwrite that would remove one of its `inputs`, or could not write its model in the end."""
    replaced = [run.resolve() / name for name in in_the_way(run)]
    for name in inputs:
        if any(map(Path(name).resolve().is_relative_to, replaced)):
            raise UserError(f"--overwrite would remove {name}, which the new run reads. Give a copy of it.")
    for marker in (run.resolve() / name / _MARKER for name in RUN_SEALED):
        if marker.exists() and not any(map(marker.is_relative_to, replaced)):
            raise UserError(f"{marker} is damaged, or is not the run's. Move its folder away, or choose another --out.")


def move_out(run: Path, replaced: Path) -> None:
    """It can be repeated, and `move_back` undoes it."""
    replaced.mkdir(exist_ok=True)
    if not RUN.is_at(replaced):
        shutil.copy2(run / RUN.marker, replaced / RUN.marker)
    RUN.write(run, {**RUN.read(run), "discarded": True})  # First, so that a half-moved run is never resumed.
    for name in (names := in_the_way(run)):
        move(run / name, free_name(replaced / name))
    remove_empty_folders(run, names)


def remove_new(run: Path) -> None:
    """What a start has written before it was refused."""
    Checkpoints(run / "checkpoints").remove_unfinished()
    for name in (names := in_the_way(run)):
        remove(run / name)
    remove_empty_folders(run, [*names, "checkpoints/step-0"])


def move_back(run: Path, replaced: Path) -> None:
    for name in sorted(files_in(replaced), key=lambda name: name == RUN.marker):
        move(replaced / name, run / name)
    remove(replaced)


def discard(run: Path, replaced: Path) -> None:
    """Delete the run that was moved out. What may be a user's work goes back, under another name."""
    with suppress(FileNotFoundError):
        ours = unchanged(replaced, _written(replaced)) if RUN.is_at(replaced) else set()
        for name in sorted({*files_in(replaced)} - ours - {RUN.marker}):
            keep(replaced / name, run / name.replace(_outermost(name), _outermost(name) + KEPT, 1))
        # Under this name, what a kill leaves of it is removed by the next start.
        remove(doomed := run / f"{replaced.name}.0.partial")
        remove(replaced.rename(doomed))
