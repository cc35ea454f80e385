"""Whatever a user puts into a run's folder, or changes there, outlives every command."""

import os
import shutil
from pathlib import Path

import pytest

from pretrain.engine.saving.checkpoints import Checkpoints
from tests.fixtures.write import FINETUNE, LAST_STEP
from tests.processes import polyenc, refusal
from tests.shards.sets import contents

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
ADDED = ("model/LICENSE", "model/context/notes.txt", "model/onnx/polyenc.json", "tensorboard/plot.png", "notes.txt")
MOVED = {
    "model/README.md": "model/README.md.kept",
    "config.yaml": "config.yaml.kept",
    "report.json": "report.json.kept",
    "blueprint/notes.txt": "blueprint.kept/notes.txt",
    "checkpoints/step-2/notes.txt": "checkpoints/step-2.kept/notes.txt",
}


@pytest.fixture
def stored(tmp_path):
    """A run of the first release, which recorded no checksums. Its files all have one time, as from a tar."""
    folder = Path(shutil.copytree(VERSION_1, tmp_path / "copy"))
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


def add_files(run, names):
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        with (run / name).open("a") as file:
            file.write(f"\n# my {name}")


def users_files(run):
    found = {name: content.rpartition(b"\n# my ") for name, content in contents(run).items()}
    return {name: first_name.decode() for name, (_, mark, first_name) in found.items() if mark}


@pytest.mark.parametrize("has_record", [pytest.param(False, marks=pytest.mark.slow), True])
def test_overwriting_a_run_removes_only_what_it_wrote(stored, has_record):
    run, command = stored / "finetune", [*FINETUNE.split(), "--steps"]
    if has_record:
        shutil.rmtree(run)
        polyenc(*command, 2, cwd=stored)
    add_files(run, [*ADDED, *MOVED])
    train = shutil.copyfile(stored / "pairs.jsonl", run / "cache/train.jsonl")
    polyenc(*command, 1, "--overwrite", "--train", train, cwd=stored)
    expected = {name: name for name in ADDED} | {kept: name for name, kept in MOVED.items()}
    assert users_files(run) == expected and train.read_bytes() == (stored / "pairs.jsonl").read_bytes()
    assert {name for name in contents(run) if ".kept" in name} == set(MOVED.values())
    assert Checkpoints(run / "checkpoints").steps() == [1] and len(list(run.glob("tensorboard/events*"))) == 1
    assert not list(run.glob(".*")) and [path.name for path in run.glob("traces/*")] == ["start-1"]


def test_lengthening_a_run_keeps_an_edited_card_and_notes_in_an_old_checkpoint(stored):
    run = stored / "finetune"
    add_files(run, ["model/README.md", "checkpoints/step-2/notes.txt", "model/context/notes.txt"])
    polyenc(*FINETUNE.split(), "--steps", LAST_STEP, cwd=stored)
    Checkpoints(run / "checkpoints").prune(0, [LAST_STEP])
    assert set(users_files(run)) == {name for name in contents(run) if ".kept" in name} | {ADDED[1]}
    assert len(users_files(run)) == 3 and Checkpoints(run / "checkpoints").steps() == [LAST_STEP]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export finetune --step 2 --out finetune/model --overwrite", "belongs to the run"),
        ("export pretrain --out finetune/cache", "belongs to the run"),
        (f"{FINETUNE} --valid finetune/valid.jsonl --overwrite", "would remove finetune/valid.jsonl"),
    ],
)
def test_a_command_that_would_spoil_a_run_is_refused(stored, command, cause):
    before = contents(stored)
    assert cause in refusal(*command.split(), cwd=stored) and contents(stored) == before


def test_a_branch_asks_for_data_that_its_parent_had_in_memory(stored):
    settings = stored / "finetune/config.yaml"
    settings.write_text(settings.read_text().replace("pairs.jsonl", f"{stored}/polyenc-x1_y/train.jsonl"))
    message = refusal("finetune", "--from", "finetune", "--out", "branch", cwd=stored)
    assert "Give the data again: train=" in message and "polyenc-x1_y" not in message
