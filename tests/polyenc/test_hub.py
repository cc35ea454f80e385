"""Fetching models by name, from a mock of the Hub."""

import json

import pytest
from huggingface_hub import constants, hf_hub_download

from polyenc_core.errors import UserError
from polyenc_core.hub import download
from tests.mock_hub import mock_hub

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NEEDED = {
    **dict.fromkeys(["config.json", "vocab.txt", "1_Pooling/config.json", "2_Dense/model.safetensors", *SHARDS], b"{}"),
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]).encode(),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub() as server:
        server.repositories["me/model"] = {**NEEDED, "pytorch_model.bin": b"pickle", "onnx/config.json": b"{}"}
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_model_is_fetched_whole_with_or_without_a_listing(hub, lists_files):
    hub.lists_files = lists_files
    assert not any(download("me/model", weights=False).rglob("*.safetensors"))
    assert files_in(download("me/model", weights=True)) == NEEDED
    hub.repositories.clear()
    assert files_in(download("me/model", weights=True)) == NEEDED
    with pytest.raises(UserError, match="could not be fetched"):
        download("me/other", weights=True)


def test_a_cache_that_transformers_filled_gets_the_pooling_and_the_tokenizer(hub):
    for name in ("config.json", *SHARDS):
        hf_hub_download("me/model", name)
    assert files_in(download("me/model", weights=True)) == NEEDED
