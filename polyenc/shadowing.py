"""Our packages have names that users also give to their scripts. This keeps the two apart."""

import importlib.util
import sys
from pathlib import Path

PACKAGES = ("slurm", "finetune", "pretrain", "ds_configs", "shards", "polyenc_core")
_ROOT = Path(__file__).resolve().parent.parent


def check_packages() -> None:
    # `python -m polyenc` puts the working folder first on the path, and the command needs nothing from there.
    if sys.argv[:1] == ["-m"] and "polyenc" in sys.orig_argv and not sys.flags.safe_path and Path.cwd() != _ROOT:
        del sys.path[0]
    for name in PACKAGES:
        module = sys.modules.get(name)
        spec = module.__spec__ if module else importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != _ROOT / name:
            culprit = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            raise ImportError(f"{culprit} hides polyenc's own package '{name}'. Rename it, e.g. to my_{culprit.name}.")
