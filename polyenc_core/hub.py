"""Fetching from the Hugging Face Hub, and uploading to it."""

import re
from contextlib import suppress
from pathlib import Path

from polyenc_core.errors import TransientError, UserError, first_line, status_may_pass

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["*.json", "vocab.txt", "merges.txt", "*.model"]
# Of a Hugging Face model and its further modules, of a fine-tuned model, and of an ONNX export.
_WEIGHTS = [
    "model*.safetensors", "[0-9]*_*/model.safetensors", "context/model*.safetensors", "candidate/model*.safetensors",
    "head.safetensors", "context.onnx*", "candidate.onnx*",
]  # fmt: skip


def could_be_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not Path(model.partition("/")[0]).exists()


def _has_weights(folder: Path) -> bool:
    """A sentence-transformers model keeps those of its further modules in folders of their own."""
    modules = [*folder.glob("[0-9]*_Dense"), *folder.glob("[0-9]*_LayerNorm")]
    return all(any(part.glob("*.safetensors")) for part in (folder, *modules)) or (folder / "context.onnx").exists()


def download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])
    ignored = ["onnx/*", "openvino/*", "coreml/*"]
    try:
        # The cached copy comes first: compute nodes are often offline, and a run must not see its model change.
        cached = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=ignored, local_files_only=True))
        is_described = any((cached / name).exists() for name in ("config.json", "polyenc.json"))
        if is_described and (not weights or _has_weights(cached)):
            return cached
    except Exception:
        pass
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # The Hub's client has many kinds, its HTTP library's among them.
        raise UserError(
            f"{model} is no folder here, and could not be fetched from the Hugging Face Hub ({first_line(error)}). "
            "Check the name, or download the model where there is a network and give its folder."
        ) from None


def is_cached(model: str) -> bool:
    """Whether this names a model that was fetched from the Hub. A relative path can look just like a Hub id."""
    from huggingface_hub import try_to_load_from_cache

    names = ("config.json", "polyenc.json")
    with suppress(ValueError):  # The Hub has stricter rules for an id.
        return could_be_hub_id(model) and any(isinstance(try_to_load_from_cache(model, name), str) for name in names)
    return False


def check_upload(hub_id: str) -> None:
    """Refuse early what `upload` would refuse."""
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(hub_id)
    except ValueError:
        raise UserError(f"'{hub_id}' is no Hub id. Give one such as your-name/your-model.") from None
    if get_token() is None:
        raise UserError("Uploading needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")


def upload(folder: Path, names: list[str], hub_id: str) -> str:
    """Upload these files and subfolders of `folder` in one commit, and give the URL. A new repository is private."""
    from huggingface_hub import CommitOperationAdd, HfApi

    paths = sorted(path for name in names for path in (folder / name, *(folder / name).rglob("*")) if path.is_file())
    files = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in paths]
    try:
        repository = HfApi().create_repo(hub_id, private=True, exist_ok=True)
        HfApi().create_commit(repository.repo_id, files, commit_message="Upload with polyenc")
    except Exception as error:  # The Hub's client has many kinds, its HTTP library's among them.
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"the Hub answered {status}" if status else first_line(error)
        problem = f"{folder} is finished, but could not be uploaded to {hub_id} ({reason})"
        if status in (401, 403):
            raise UserError(f"{problem}. Give a token that may write there: `hf auth login`, or HF_TOKEN.") from None
        if status and not status_may_pass(status):
            cause = getattr(error, "server_message", None) or "Check the name"
            raise UserError(f"{problem}. {cause.rstrip('.')}. Then run the command again.") from None
        raise TransientError(problem) from None
    return str(repository.url)
