"""An index that follows its folder. A new one takes over only once it has been checked, and has answered."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.search.index import Index
from polyenc_core.console import log, warn
from polyenc_core.errors import first_line


def _version(folder: Path) -> object:
    """Differs once any file has been replaced or written into. Hidden files are a writer's work in progress."""
    try:
        files = {path.name: path.stat() for path in folder.iterdir() if not path.name.startswith(".")}
    except OSError as error:  # A folder that is being deleted differs from an empty one, and that from none.
        return str(error)
    return sorted((name, file.st_ino, file.st_size, file.st_ctime_ns) for name, file in files.items())


class LiveIndex:
    def __init__(self, folder: Path, try_out: Callable[[Index], object]) -> None:
        """`try_out` raises if the model cannot rank with an index."""
        self._folder, self._try_out = folder, try_out
        self._seen = _version(folder)
        # A batch keeps the index that it began with, which is a private copy of the folder.
        self.index = self._checked()
        # False while the folder holds something that was refused.
        self.is_current = True

    def _checked(self) -> Index:
        index = Index.open(self._folder)
        self._try_out(index)
        return index

    def refresh(self) -> None:
        if (version := _version(self._folder)) == self._seen:
            return
        try:
            index, problem = self._checked(), None
        except Exception as error:  # Whatever is wrong with the new index, the old one still works.
            index, problem = self.index, first_line(error)
        if _version(self._folder) != version:  # It is still being written.
            return
        self.index, self.is_current, self._seen = index, problem is None, version
        if problem is None:
            log(f"Reloaded {self._folder}: {index.contents}.")
        else:
            warn(f"The earlier index stays in use. {problem}")

    @contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        stopped = threading.Event()

        def watch() -> None:
            while not stopped.wait(seconds):
                self.refresh()

        thread = threading.Thread(target=watch, name="index")
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
