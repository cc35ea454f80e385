"""`submit --sweep`: a training command for each combination of some keys' values."""

import itertools
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from polyenc_core.settings import Settings
from polyenc_core.urls import redact
from pretrain.formats import RUN

_LONGEST_NAME = 100


def without_flags(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """Each of `flags` takes one value."""
    pairs = zip(["", *words], words, strict=False)
    return [word for last, word in pairs if {last, word.partition("=")[0]}.isdisjoint(flags)]


def _parsed(settings: type[Settings], key: str, text: str) -> object:
    """So that 1e-3 equals 0.001. A wrong value is refused later, with its command."""
    annotation: Any = settings.model_fields[key].annotation
    with suppress(ValidationError):
        return TypeAdapter(annotation).validate_python(settings.from_text(key, text))
    return text


def read_grid(sweeps: Sequence[str], settings: type[Settings], given: Collection[str]) -> dict[str, list[str]]:
    """Each key's values. `given` has the keys that the command's flags set."""
    grid: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, listed = sweep.partition("=")
        key, texts = key.strip().replace("-", "_"), [text.strip() for text in listed.split(",")]
        if not all(texts):
            raise UserError(f"--sweep takes KEY=V1,V2,... with no empty value, and got '{redact(sweep)}'.")
        settings.check_key(key, "--sweep")
        if key in grid:
            raise UserError(f"--sweep names {key} twice. List all of its values in one --sweep.")
        if key in given:
            raise UserError(f"--sweep varies {key}, and the command sets it too. Leave it out of the command.")
        values = [_parsed(settings, key, redact(text)) for text in texts]
        if repeated := [text for index, text in enumerate(texts) if values[index] in values[:index]]:
            raise UserError(f"--sweep {key} has the value {redact(repeated[0])} twice. Give each value once.")
        grid[key] = texts
    return dict(sorted(grid.items()))  # The order of the flags must not rename the runs.


def run_name(values: dict[str, str]) -> str:
    """A hash keeps apart the values that had to be changed.

    >>> run_name({"lr": "1e-4", "seed": "0"})
    'lr-1e-4_seed-0'
    """
    exact = "_".join(f"{key}-{redact(text)}" for key, text in values.items())
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", exact)[:_LONGEST_NAME]
    return safe if safe == exact else f"{safe}-{fingerprint(exact)[:8]}"


def commands(argv: Sequence[str], out: Path, grid: dict[str, list[str]], mirror: object) -> list[list[str]]:
    if RUN.is_at(out):
        raise UserError(f"{out} is a run, and a sweep needs a folder for several. Choose another --out.")
    shared, result = without_flags(argv, ["--out", "--mirror"]), []
    for texts in itertools.product(*grid.values()):
        name = run_name(values := dict(zip(grid, texts, strict=True)))
        if url := values.get("mirror", mirror):  # Runs cannot share one.
            values["mirror"] = f"{str(url).rstrip('/')}/{name}"
        keys = [word for key, text in values.items() for word in ("--set", f"{key}={text}")]
        result.append([*shared, *keys, f"--out={out / name}"])
    return result
