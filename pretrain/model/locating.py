"""Finding what a MODEL argument means: a folder, a run or a Hub id."""

from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.hub import could_be_hub_id, download
from polyenc_core.model_guard import check_self_contained
from pretrain.formats import RUN


def _folder_of(model: str | Path, weights: bool) -> Path:
    folder = Path(model)
    if RUN.is_at(folder):
        if not (folder / "model" / "polyenc.json").exists():
            raise UserError(
                f"The run {folder} has no model yet. Finish it, or take one from a checkpoint: "
                f"polyenc export {folder} --out DIR"
            )
        return folder / "model"
    if folder.is_dir():
        return folder
    if isinstance(model, Path) or not could_be_hub_id(model):
        raise UserError(
            f"{model} {'is a file' if folder.exists() else 'does not exist'}. Give a model's folder, a run or a Hub id."
        )
    return download(model, weights)


def locate_model(model: str | Path, weights: bool = True) -> Path:
    """Its folder, checked. `weights` says whether more than its tokenizer will be loaded."""
    folder = _folder_of(model, weights)
    for part in ("", "tokenizer", "context", "candidate"):
        check_self_contained(folder / part, weights)
    return folder
