"""Data sets that hold several parts, such as train and test, of which a command must read only one."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

# The names of the part to read, the best first.
Split = Sequence[str]
TRAIN: Split = ("train", "training")
VALID: Split = ("valid", "validation", "dev", "val")
TEST: Split = ("test", *VALID)
VALID_OR_TEST: Split = (*VALID, "test")
DOCUMENTS: Split = ("corpus",)


def matching(names: Collection[str], split: Split) -> list[str]:
    """Such as `train_sft` for `train`."""
    found = ([name for name in names if re.split(r"[\W_]", name.lower())[0] == wanted] for wanted in split)
    return next(filter(None, found), [])


def beir_file(folder: Path, name: str) -> Path | None:
    return next(iter(sorted(folder.glob(f"{name}.jsonl*"))), None)


def parts_of(folder: Path) -> dict[str, Path]:
    """The parts of a folder from `DatasetDict.save_to_disk`, or of a BEIR folder. Any other folder has none."""
    if (folder / "dataset_dict.json").is_file():
        return {path.name: path for path in sorted(folder.iterdir()) if (path / "state.json").is_file()}
    if (folder / "qrels").is_dir() and (corpus := beir_file(folder, "corpus")):
        return {path.name.partition(".")[0]: path for path in sorted(folder.glob("qrels/*.tsv*"))} | {"corpus": corpus}
    return {}


def choose_parts(names: Collection[str], split: Split) -> list[str]:
    """The parts with the wanted name, or else all that hold examples."""
    return matching(names, split) or [name for name in names if name not in DOCUMENTS]


def describe_choice(chosen: Collection[str], names: Collection[str]) -> str:
    others = [name[:40] for name in sorted(names) if name not in chosen][:10]
    return f"read {', '.join(chosen)}, and not {', '.join(others)}" if others else ""
