"""Making a folder fail as a network file system does, for the soak and the tests."""

import os
import sys

_EVENTS = {"open", "os.chmod", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.scandir", "shutil.rmtree"}


def inject(folder, fault):
    """From now on, each of this process's calls below `folder` fails with the errno that `fault(call, path)` gives."""

    def check(call, path):
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        if f"{name}/".startswith(f"{folder}/") and (number := fault(call, name)):
            raise OSError(number, os.strerror(number), name)

    def stat(path, real=os.stat, **options):
        check("os.stat", path)
        return real(path, **options)

    def fsync(descriptor, real=os.fsync):
        check("os.fsync", os.readlink(f"/proc/self/fd/{descriptor}"))  # noqa: PTH115
        real(descriptor)

    sys.addaudithook(lambda event, arguments: event in _EVENTS and check(event, arguments[0]))
    os.stat, os.fsync = stat, fsync
