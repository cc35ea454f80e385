"""Data sets that hold several parts, such as train and test, of which a command must read only one."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

# The names of the part to read, the best first.
Split = Sequence[str]
TRAIN: Split = ("train", "training")
VALID: Split = ("valid", "validation", "dev", "val")
_TEST = ("test", "testing", "eval", "evaluation", "holdout", "heldout")
TEST: Split = (*_TEST, *VALID)
VALID_OR_TEST: Split = (*VALID, *_TEST)
DOCUMENTS: Split = ("corpus",)
_NO_TOPICS = ("test", "valid", "val", "holdout", "heldout")
# As in `test set` and `test-00000-of-00004.csv.gz`.
_FILLER = re.compile(r"set|data|split|of|[ct]sv|jsonl?|txt|xlsx?|ods|parquet|arrow|tar|gz|bz|xz|zst")


def is_markdown(name: str) -> bool:
    return bool(re.search(r"(?i)\.(md|markdown)(\.(gz|bz2|xz|zst))?$", name))


def _split_and_rest(name: str) -> tuple[str, str]:
    """The word of a name that may be a split's, and its other words."""
    words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if not _FILLER.fullmatch(word)]
    found = next((word for word in words if word in (*TRAIN, *TEST)), "")
    return found, " ".join(word for word in words if word != found)


def of_split(names: Collection[str], split: Split) -> list[str]:
    """Of a folder's files, a workbook's tabs or an object's keys, those of `split`; all, if they are not named so.

    >>> of_split(["shop-train.csv", "shop-test.csv", "labels.txt"], TRAIN)
    ['shop-train.csv']
    >>> of_split(["Payroll", "Training", "Test drives"], TRAIN)
    ['Payroll', 'Training', 'Test drives']
    >>> of_split(["Payroll", "Leave", "Travel", "Desks", "Training", "Evaluation", "test"], TRAIN)
    ['Payroll', 'Leave', 'Travel', 'Desks', 'Training', 'Evaluation']
    """
    words, rests = ({name: _split_and_rest(name)[part] for name in names} for part in (0, 1))
    trained = {rests[name] for name in names if words[name] in TRAIN}
    # Such as `test` alone, or `shop-test` beside `shop-train`.
    plain = {name for name in names if words[name] in TEST and rests[name] in ("", *trained)}
    if 2 * sum(map(bool, words.values())) < len(names):  # Most are topics, and so may Training and Evaluation be.
        twins = {rests[name] for name in names if words[name] == "train"}
        certain = {name for name in plain if words[name] in _NO_TOPICS or rests[name] in twins}
        words = {name: word if name in certain else "" for name, word in words.items()}
    elif not (plain or "train" in names or (all(words.values()) and trained)):
        return list(names)
    found = ([name for name in names if words[name] == wanted] for wanted in (*split, *[""] * ("train" in split)))
    return next(filter(None, found), list(names))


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
    """The parts with the wanted name, such as `train_sft` for `train`, or else all that hold examples."""
    found = ([name for name in names if re.split(r"[\W_]", name.lower())[0] == wanted] for wanted in split)
    return next(filter(None, found), [name for name in names if name not in DOCUMENTS])


def describe_choice(chosen: Collection[str], names: Collection[str]) -> str:
    def listed(names: Collection[str]) -> str:
        return ", ".join(name[:40] for name in list(names)[:10]) + ", ..." * (len(names) > 10)

    others = sorted(set(names).difference(chosen))
    return f"read {listed(chosen)}, and not {listed(others)}" if others else ""
