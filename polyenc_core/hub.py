"""Fetching from the Hugging Face Hub, and uploading to it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from polyenc_core.errors import TransientError, UserError, first_line, is_transient_status

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DESCRIPTIONS = ("config.json", "polyenc.json")
_SMALL_FILES = ["*.json", "vocab.txt", "merges.txt", "bpe.codes", "*.model"]
# Of a Hugging Face model and its further modules, of a fine-tuned model, and of an ONNX export.
_WEIGHTS = [
    "model*.safetensors", "[0-9]*_*/model.safetensors", "context/model*.safetensors", "candidate/model*.safetensors",
    "head.safetensors", "context.onnx*", "candidate.onnx*",
    "model_head.pkl",  # SetFit's. It is never opened, but must be named as unused.
]  # fmt: skip
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
# What transformers and sentence-transformers ask for by name.
_USUAL_FILES = [
    *_DESCRIPTIONS, "model.safetensors", "model.safetensors.index.json", "adapter_config.json", "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt",
    "bpe.codes", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model",
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "model_head.pkl",
]  # fmt: skip


def could_be_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not Path(model.partition("/")[0]).exists()


def _cached_snapshot(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The Hub has stricter rules for an id.
        for name in _DESCRIPTIONS:
            if isinstance(path := try_to_load_from_cache(model, name), str):
                return Path(path).parent
    return None


def is_cached(model: str) -> bool:
    """Whether this names a model that was fetched from the Hub. A relative path can look just like a Hub id."""
    return could_be_hub_id(model) and _cached_snapshot(model) is not None


def _files_found_by_name(model: str, revision: str | None) -> list[str]:
    """For a mirror that serves files but no listing: the usual files, and those that they name."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

    def exists(name: str) -> bool:
        try:
            return bool(get_hf_file_metadata(hf_hub_url(model, name, revision=revision)))
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            return False

    def content(name: str) -> Any:
        url = hf_hub_url(model, name, revision=revision)
        return get_session().get(url, headers=build_hf_headers(), follow_redirects=True).raise_for_status().json()

    found, named = list(filter(exists, _USUAL_FILES)), set[str]()
    if "model.safetensors.index.json" in found:
        named |= set(content("model.safetensors.index.json")["weight_map"].values())
    if "modules.json" in found:
        folders = {module["path"] for module in content("modules.json")} - {""}
        named |= {f"{folder}/{name}" for folder in folders for name in _USUAL_FILES}
    if "polyenc.json" in found:
        entries = content("polyenc.json").get("files", [])
        named |= {*entries, *(f"{entry}/{name}" for entry in entries if "." not in entry for name in _USUAL_FILES)}
    return found + list(filter(exists, sorted(named - set(found))))


def _fetch(model: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    try:
        names = list_repo_files(model, revision=revision)
    except HfHubHTTPError:
        names = _files_found_by_name(model, revision)
    if not (description := next((name for name in _DESCRIPTIONS if name in names), None)):
        raise FileNotFoundError("no config.json was found there")
    snapshot = Path(hf_hub_download(model, description, revision=revision)).parent
    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])
    wanted = filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES)
    # The weights come last, so that a cache which has them has all the rest.
    for name in sorted(wanted, key=lambda name: (name.endswith(".safetensors"), "/" not in name)):
        hf_hub_download(model, name, revision=snapshot.name)
    return snapshot


def _receipt(snapshot: Path, weights: bool) -> Path:
    """Other libraries share the cache, and fetch only the files that they need. This says that we have all of ours."""
    return snapshot.parent.parent / f".polyenc-{snapshot.name}{'-weights' if weights else ''}"


def download(model: str, weights: bool) -> Path:
    """A cached revision is kept: compute nodes are often offline, and a run must not see its model change."""
    cached = _cached_snapshot(model)
    if cached and (_receipt(cached, weights).exists() or _receipt(cached, weights=True).exists()):
        return cached
    try:
        snapshot = _fetch(model, cached.name if cached else None, weights)
    except Exception as error:  # The Hub's client has many kinds, its HTTP library's among them.
        if cached and (not weights or any(cached.glob("*.safetensors")) or (cached / "context.onnx").exists()):
            return cached
        raise UserError(
            f"{model} is no folder here, and could not be fetched from the Hugging Face Hub ({first_line(error)}). "
            "Check the name, or download the model where there is a network and give its folder."
        ) from None
    with suppress(OSError):  # The cache may be read-only.
        _receipt(snapshot, weights).touch()
    return snapshot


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
    """Upload these files of `folder` in one commit, and give the URL. A new repository is private."""
    from huggingface_hub import CommitOperationAdd, HfApi

    files = [CommitOperationAdd(name, folder / name) for name in names]
    try:
        repository = HfApi().create_repo(hub_id, private=True, exist_ok=True)
        HfApi().create_commit(repository.repo_id, files, commit_message="Upload with polyenc")
    except Exception as error:  # The Hub's client has many kinds, its HTTP library's among them.
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"the Hub answered {status}" if status else first_line(error)
        problem = f"{folder} is finished, but could not be uploaded to {hub_id} ({reason})"
        if status in (401, 403):
            raise UserError(f"{problem}. Give a token that may write there: `hf auth login`, or HF_TOKEN.") from None
        if status and not is_transient_status(status):
            cause = getattr(error, "server_message", None) or "Check the name"
            raise UserError(f"{problem}. {cause.rstrip('.')}. Then run the command again.") from None
        raise TransientError(problem) from None
    return str(repository.url)
