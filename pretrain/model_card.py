"""What every exported model has: its weights, where it came from, and a card that says so."""

import io
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from polyenc_core.errors import WriteError, first_line
from polyenc_core.fingerprints import fingerprint
from polyenc_core.hub import is_cached
from polyenc_core.storage import Json
from pretrain.engine.saving.checkpoints import shard_files
from pretrain.engine.saving.run_folder import RunFolder, read_log
from pretrain.formats import CHECKPOINT
from pretrain.names import public_name
from shards.tokenizer import FILES

# The keys of both kinds of training that name data, and what a card calls each.
_DATA_KEYS = {
    "data": "Shard sets", "train": "Training file", "valid": "Validation file", "answers": "Answers",
    "candidates": "Candidates",
}  # fmt: skip


def checkpoint_fingerprint(checkpoint: Path) -> str:
    return fingerprint(shard_files(CHECKPOINT.read(checkpoint)["content"]))


def base_model(name: str) -> Json:
    return {"name": name, "on_hub": True} if is_cached(name) else {"name": public_name(name), "on_hub": False}


def _stage(ancestor: Json) -> Json:
    """An earlier release did not record an ancestor's data by name."""
    recorded, objectives = ancestor.get("stage", {}), ancestor["settings"].get("objectives")
    return {"until_step": ancestor["step"], "data": recorded.get("data", ["unnamed"]), "objectives": objectives}


def _inputs(run: RunFolder) -> Json:
    """What the run started from, and what it read."""
    settings, description = run.last_settings(), run.description()
    listed = {key: settings[key] if key == "data" else [settings[key]] for key in _DATA_KEYS if settings.get(key)}
    data: Json = {key: list(map(public_name, names)) for key, names in listed.items()}
    if "train" in data and description.get("steps_per_epoch"):
        data["examples"] = round(description["steps_per_epoch"] * settings["global_batch_size"])
    stages = [_stage(ancestor) for ancestor in description.get("lineage", []) if ancestor["step"]]
    data |= {"earlier_stages": stages} if stages else {}
    return {"base_model": base_model(settings["init"]) if settings.get("init") else None, "data": data}


def provenance(run: RunFolder, checkpoint: Path | None) -> Json:
    """Without a checkpoint, of the run's start."""
    progress = CHECKPOINT.read(checkpoint)["content"]["progress"] if checkpoint else {"step": 0, "tokens": 0}
    validation: Json = {}
    with suppress(OSError):  # Trouble with a log must not cost the model.
        validation = next((line for line in read_log(run.validation) if line["step"] == progress["step"]), {})
    return {
        "checkpoint": checkpoint and checkpoint_fingerprint(checkpoint),
        "step": progress["step"],
        "tokens": progress["tokens"],
        "validation": {name: value for name, value in validation.items() if name != "step"},
        "settings": run.description()["settings"],
        **_inputs(run),
    }


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """Around a library's `save_pretrained` into `folder`."""
    try:
        with redirect_stdout(io.StringIO()):  # Where accelerate is installed, this imports DeepSpeed, which greets.
            yield
    except SafetensorError as error:
        raise WriteError(
            f"Cannot write the model in {folder} ({first_line(error)}). Free some space, and run the command again."
        ) from None
    for path in folder.rglob("*.safetensors"):
        path.chmod((path.parent / "config.json").stat().st_mode)  # safetensors leaves its files private.


def save_with_tokenizer(model: Any, run: RunFolder, folder: Path) -> None:
    with saving(folder):
        model.save_pretrained(folder)
    for name in FILES:
        shutil.copyfile(run.model_config / name, folder / name)


def _code(value: object) -> str:
    """A value as inline code, which nothing in it can end."""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(rows: Json, header: str) -> str:
    cells = (f"| {key} | " + _code(value).replace("|", "\\|") + " |" for key, value in rows.items())
    return "\n".join([f"| {header} | Value |", "|---|---|", *cells])


def _history(origin: Json) -> str:
    base = origin.get("base_model")
    if not origin.get("step"):
        return f"Its weights are those of {_code(base['name'])}." if base else ""
    start = f" from {_code(base['name'])}" if base else ""
    return (
        f"polyenc trained it{start} for {origin['step']:,} steps, on {origin['tokens']:,} tokens. It reflects its "
        "training text, with any bias or private detail in it."
    )


def write_card(folder: Path, metadata: str, summary: str, use: str, origin: Json, notes: Sequence[str] = ()) -> None:
    """`origin` is a `provenance`, or as much of one as is known. `notes` follow the code of `use`."""
    base, data = origin.get("base_model") or {}, origin.get("data") or {}
    if base.get("on_hub"):
        metadata += f"\nbase_model: {json.dumps(base['name'])}"
    files = {title: ", ".join(data[key]) for key, title in _DATA_KEYS.items() if key in data}
    for stage in data.get("earlier_stages", []):
        objectives = f" ({stage['objectives']})" if stage["objectives"] else ""
        files[f"Earlier, until step {stage['until_step']:,}"] = ", ".join(stage["data"]) + objectives
    examples = {"Training examples": f"{data['examples']:,}"} if "examples" in data else {}
    tables = [
        ("Training data", "Input", files | examples),
        ("Results on held-out data", "Measure", origin.get("validation")),
        ("Settings", "Key", origin.get("settings")),
    ]
    sections = [
        f"---\n{metadata}\ntags:\n- polyenc\n---",
        "# Model card",
        f"{summary} {_history(origin)}".strip(),
        f"## Use\n\n```python\n{use}\n```",
        *notes,
        *(f"## {title}\n\n{_table(rows, header)}" for title, header, rows in tables if rows),
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
