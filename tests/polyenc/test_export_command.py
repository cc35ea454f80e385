"""Model cards, copies of models, and `--push`, which only ever meets a mock of the Hub."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

from polyenc import Ranker
from pretrain.model_card import base_model, write_card
from tests.mock_hub import TOKEN, environment, mock_hub
from tests.processes import TIME_LIMIT, polyenc, refusal

ROOT = Path(__file__).parents[2]


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub():
    with mock_hub() as server:
        yield server


@pytest.fixture
def python(hub, tmp_path):
    def run(*argv, token=TOKEN):
        env = {**environment(hub, tmp_path / "home", token), "PYTHONPATH": str(ROOT), "PATH": os.environ["PATH"]}
        command = [sys.executable, *map(str, argv)]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=TIME_LIMIT)

    return run


def test_a_card_names_the_base_model_the_data_and_the_results_but_no_path(trained, small_encoder):
    folder = trained("poly") / "model"
    card, description = (folder / "README.md").read_text(), (folder / "polyenc.json").read_text()
    assert "polyenc trained it from `encoder`" in card and ModelCard(card).data.base_model is None
    assert "| Training file | `train.jsonl` |" in card and "| Training examples | `600` |" in card
    assert f"| recall@1 | `{json.loads(description)['validation']['recall@1']:.4g}` |" in card
    assert "| Shard sets | `shards` |" in (small_encoder / "README.md").read_text()
    assert str(trained("poly").parent) not in card + description


def test_a_card_links_only_to_a_model_that_came_from_the_hub(tmp_path, monkeypatch):
    cached = tmp_path / "models--someone--encoder"
    for name, text in ((f"snapshots/{'a' * 40}/config.json", "{}"), ("refs/main", "a" * 40)):
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for name, linked in (("someone/encoder", "someone/encoder"), ("runs/reddit", None), ("a--b/c..d", None)):
        origin = {"base_model": base_model(name), "data": {"train": ["a`|\n# <b>.csv"]}}
        write_card(tmp_path, "library_name: polyenc", "A model.", "pass", origin)
        card = ModelCard.load(tmp_path / "README.md")
        assert card.data.base_model == linked and "| `` a`\\| # <b>.csv `` |" in card.text


def test_a_model_is_copied_without_the_users_own_files(trained, tmp_path):
    model, out = shutil.copytree(trained("poly") / "model", tmp_path / "model"), tmp_path / "out"
    expected = files_of(model)
    for name in ("notes.txt", "context/notes.txt"):
        (model / name).write_text("private")
    polyenc("export", model, "--out", out)
    assert files_of(out) == expected
    assert "already finished" in polyenc("export", model, "--out", model, "--overwrite").err
    assert "--overwrite" in refusal("export", trained("bi") / "model", "--out", out)
    assert "is no run" in refusal("export", model, "--out", out, "--step", 1)
    assert "--to" in refusal("export", model / "context", "--out", out)
    (model / "head.safetensors").unlink()
    assert "head.safetensors is missing" in refusal("export", model, "--out", tmp_path / "other")
    assert files_of(out) == expected and not (tmp_path / "other").exists()


def test_a_pushed_model_is_private_and_loads_by_its_id(trained, hub, python, tmp_path):
    model = shutil.copytree(trained("poly") / "model", tmp_path / "out")
    expected = files_of(model)
    for name in ("notes.txt", "context/notes.txt", "README.md"):
        (model / name).write_text("private")
    del expected["README.md"]
    pushed = python("-m", "polyenc", "export", "out", "--out", "out", "--push", "me/ranker")
    assert (pushed.returncode, pushed.stdout) == (0, f"{hub.url}/me/ranker\n"), pushed.stderr
    assert hub.repositories == {"me/ranker": expected} and hub.visibility == {"me/ranker": "private"}
    assert hub.large_files and "hf upload me/ranker out/README.md" in pushed.stderr

    fetched = python("-c", "from pretrain.model.locating import locate_model; print(locate_model('me/ranker'))")
    arguments = ("we like cats", ["two cats", "old trains"])
    assert Ranker.load(fetched.stdout.strip()).score(*arguments) == Ranker.load(model).score(*arguments)


@pytest.mark.slow
def test_a_failed_push_says_why_and_can_be_repeated(trained, hub, python, tmp_path):
    def push(name="ranker", **options):
        ended = python("-m", "polyenc", "export", trained("poly") / "model", "--out", "out", "--push", name, **options)
        assert "Traceback" not in ended.stderr and TOKEN not in ended.stderr
        return ended.returncode, ended.stderr

    for (code, message), cause in ((push("a/b/c"), "is no Hub id"), (push(token=None), "hf auth login")):
        assert code == 2 and cause in message and not (tmp_path / "out").exists()
    code, message = push(token="hf_another")
    assert code == 2 and "out is finished" in message and "401" in message and not hub.repositories
    hub.commit_status = 503
    code, message = push()
    assert code == 1 and "run the same command again" in message
    hub.commit_status = 200
    assert push()[0] == 0 and hub.repositories == {"me/ranker": files_of(tmp_path / "out")}
