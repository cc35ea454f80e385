import os
from pathlib import Path

import pytest

os.environ.setdefault("POLYENC_QUIET", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from tests.corpora import topic_pairs, write_conversations, write_lines
from tests.gpu.choice import hide_gpus
from tests.needs import hub_model, skip_unless
from tests.processes import polyenc

hide_gpus()


def pytest_collection_modifyitems(items):
    """Slurm's tests take longest and mostly wait, so they start first, and the quickest come last."""
    order = ["slurm", "gpu", "pretrain", "finetune", "polyenc", "shards"]
    items.sort(key=lambda item: order.index(item.path.parent.name))


@pytest.fixture(scope="session")
def samples():
    """The folder of real samples."""
    folder = os.environ.get("POLYENC_SAMPLES")
    skip_unless(folder and Path(folder).is_dir(), "POLYENC_SAMPLES does not name a folder of real samples")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def bert_tiny():
    return hub_model("google/bert_uncased_L-2_H-128_A-2")


@pytest.fixture(scope="session")
def conversations(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("corpus") / "conversations.jsonl", 300)


@pytest.fixture(scope="session")
def small_shards(tmp_path_factory, conversations):
    out = tmp_path_factory.mktemp("small") / "shards"
    polyenc("shard", conversations, "--out", out, "--vocab-size", 400, "--max-tokens", 48, "--set", "valid_share=0.1")
    return out


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory, small_shards):
    """A briefly pre-trained tiny BERT."""
    run = tmp_path_factory.mktemp("small") / "run"
    polyenc(
        "pretrain", "--data", small_shards, "--out", run, "--size", "tiny", "--steps", 4, "--global-batch-tokens", 512
    )
    return run / "model"


@pytest.fixture(scope="session")
def task_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    return write_lines(folder / "train.jsonl", topic_pairs(600)), write_lines(
        folder / "valid.jsonl", topic_pairs(60, 1, 9)
    )


@pytest.fixture(scope="session")
def trained(tmp_path_factory, task_files, small_encoder):
    """Gives a run of an architecture, trained on first use."""
    folder = tmp_path_factory.mktemp("trained")

    def run_of(arch):
        if not (folder / arch).exists():
            own = (
                ["--steps", 3, "--global-batch-size", 4]
                if arch == "cross"
                else ["--steps", 30, "--global-batch-size", 32]
            )
            polyenc(
                "finetune", "--train", task_files[0], "--valid", task_files[1], "--init", small_encoder, "--arch", arch,
                "--out", folder / arch, "--max-context-tokens", 24, "--max-candidate-tokens", 12, "--dropout", 0,
                "--set", "valid_epochs=2", *own,
            )  # fmt: skip
        return folder / arch

    return run_of
