"""What every exported model has: its weights, where it came from, and a card that says so."""

import io
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from polyenc_core.errors import WriteError, first_line
from polyenc_core.storage import Json, fingerprint
from pretrain.engine.saving.checkpoints import shard_files
from pretrain.engine.saving.run_folder import RunFolder, read_log
from pretrain.formats import CHECKPOINT
from shards.tokenizer import FILES


def checkpoint_fingerprint(checkpoint: Path) -> str:
    return fingerprint(shard_files(CHECKPOINT.read(checkpoint)["content"]))


def provenance(run: RunFolder, checkpoint: Path) -> Json:
    progress = CHECKPOINT.read(checkpoint)["content"]["progress"]
    validation: Json = {}
    with suppress(OSError):  # Trouble with a log must not cost the model.
        validation = next((line for line in read_log(run.validation) if line["step"] == progress["step"]), {})
    return {
        "checkpoint": checkpoint_fingerprint(checkpoint),
        "step": progress["step"],
        "tokens": progress["tokens"],
        "validation": {name: value for name, value in validation.items() if name != "step"},
        "settings": run.description()["settings"],
    }


def save_with_tokenizer(model: Any, run: RunFolder, folder: Path) -> None:
    try:
        with redirect_stdout(io.StringIO()):  # Where accelerate is installed, this imports DeepSpeed, which greets.
            model.save_pretrained(folder)
    except SafetensorError as error:
        raise WriteError(
            f"Cannot write the model in {folder} ({first_line(error)}). Free some space, and run the command again."
        ) from None
    for path in folder.glob("*.safetensors"):
        path.chmod((folder / "config.json").stat().st_mode)  # safetensors leaves its files private.
    for name in FILES:
        shutil.copyfile(run.model_config / name, folder / name)


def write_card(folder: Path, metadata: str, summary: str, use: str, origin: Json) -> None:
    def table(rows: Json) -> str:
        cells = (
            (key, f"{value:.4g}" if isinstance(value, float) else str(value).replace("|", "\\|"))
            for key, value in rows.items()
        )
        return "\n".join(["| Key | Value |", "|---|---|", *(f"| {key} | `{value}` |" for key, value in cells)])

    sections = [
        f"---\n{metadata}\ntags:\n- polyenc\n---",
        "# Model card",
        f"{summary} polyenc trained it for {origin['step']:,} steps, on {origin['tokens']:,} tokens. It reflects its "
        "training text, with any bias or private detail in it.",
        f"## Use\n\n```python\n{use}\n```",
        *([f"## On held-out data\n\n{table(origin['validation'])}"] if origin["validation"] else []),
        f"## Settings\n\n{table(origin['settings'])}",
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
