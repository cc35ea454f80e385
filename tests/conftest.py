import os
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

os.environ.setdefault("POLYENC_QUIET", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# The speeds of stand-in GPUs must not reach the developer's own plans. The Hub's cache stays where it is.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")))
os.environ["XDG_CACHE_HOME"] = str(Path(tempfile.gettempdir(), f"polyenc-test-cache-{os.getuid()}"))

from tests.corpora import topic_pairs, write_conversations, write_lines
from tests.gpu.choice import IS_NULL, hide_gpus
from tests.needs import hub_model
from tests.processes import ONLY_NEURAL, polyenc

hide_gpus()
collect_ignore = [] if IS_NULL else ["cuda"]


def pytest_collection_modifyitems(items):
    """Slurm's tests take longest and mostly wait, so they start first, and the quickest come last."""
    order = ["slurm", "gpu", "pretrain", "finetune", "polyenc", "shards"]
    items.sort(key=lambda item: order.index(item.path.parent.name) if item.path.parent.name in order else len(order))


@pytest.fixture
def saved(tmp_path):
    """Write text or bytes to a file. The default name says nothing about its format."""

    def save(content, name="input"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(scope="session")
def samples():
    """The folder of real samples."""
    folder = os.environ.get("POLYENC_SAMPLES")
    if not folder:
        pytest.skip("POLYENC_SAMPLES does not name a folder of real samples")
    assert Path(folder).is_dir(), f"POLYENC_SAMPLES names {folder}, which is no folder"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def bert_tiny():
    return hub_model("google/bert_uncased_L-2_H-128_A-2")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives the path that `make(path)` has written, for the first of pytest-xdist's workers that asked for it."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def path_of(name, make):
        with FileLock(folder / f"{name}.lock"):
            if not (folder / f"{name}.made").exists():
                make(folder / name)
                (folder / f"{name}.made").touch()
        return folder / name

    return path_of


@pytest.fixture(scope="session")
def conversations(made_once):
    return made_once("conversations.jsonl", lambda path: write_conversations(path, 300))


@pytest.fixture(scope="session")
def small_shards(made_once, conversations):
    flags = ("--vocab-size", 400, "--max-tokens", 48, "--set", "valid_share=0.1")
    return made_once("shards", lambda out: polyenc("shard", conversations, "--out", out, *flags))


@pytest.fixture(scope="session")
def small_encoder(made_once, small_shards):
    """A briefly pre-trained tiny BERT."""
    flags = ("--encoder", "bert", "--size", "tiny", "--steps", 4, "--global-batch-tokens", 512)
    return made_once("encoder", lambda run: polyenc("pretrain", "--data", small_shards, "--out", run, *flags)) / "model"


@pytest.fixture(scope="session")
def task_files(made_once):
    train = made_once("train.jsonl", lambda path: write_lines(path, topic_pairs(600)))
    return train, made_once("valid.jsonl", lambda path: write_lines(path, topic_pairs(60, 1, 9)))


@pytest.fixture(scope="session")
def trained(made_once, task_files, small_encoder):
    """Gives a run of an architecture, trained on first use. Its scores are those of its head alone."""

    def train(run):
        steps, batch = (3, 4) if run.name == "cross" else (30, 32)
        polyenc(
            "finetune", "--train", task_files[0], "--valid", task_files[1], "--init", small_encoder, "--arch", run.name,
            "--out", run, "--max-context-tokens", 24, "--max-candidate-tokens", 12, "--dropout", 0,
            "--set", "valid_epochs=2", "--steps", steps, "--global-batch-size", batch, *ONLY_NEURAL,
        )  # fmt: skip

    return lambda arch: made_once(arch, train)
