"""What earlier versions stored must open, whole."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForPreTraining

from polyenc import Ranker
from polyenc.cli import parse
from polyenc.commands.training import prepare_training
from tests.fixtures import write_version_2, write_version_3
from tests.fixtures.write import CONTEXT, FINETUNE, LAST_STEP, PRETRAIN, losses
from tests.processes import polyenc, refusal

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["version-1"])
def stored(request, tmp_path):
    return Path(shutil.copytree(FIXTURES / request.param, tmp_path / "moved"))


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("command", [PRETRAIN, FINETUNE])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_stored_run_resumes_as_it_would_have(stored, command, stage):
    kind = command.split()[0]
    if stage == 2:
        shutil.rmtree(stored / kind / "checkpoints/step-2/deepspeed")  # Nothing needs DeepSpeed's own copy.
    ended = polyenc(*command.split(), "--steps", LAST_STEP, "--zero-stage", stage, cwd=stored)
    assert "Continuing from step" in ended.err
    assert losses(stored / kind) == pytest.approx(expected(stored)[kind], rel=1e-4)


@pytest.mark.parametrize("kind", ["pretrain", "finetune"])
def test_a_branch_of_a_stored_run_continues_as_that_would_have(stored, kind):
    ended = polyenc(kind, "--from", kind, "--out", "branch", "--steps", LAST_STEP, cwd=stored)
    assert "with the same data and settings" in ended.err
    assert losses(stored / "branch") == pytest.approx(expected(stored)[kind], rel=1e-4)


def test_stored_models_and_indexes_give_the_same_answers(stored):
    polyenc("export", "finetune", "--out", "exported", cwd=stored)
    for model, source in (("finetune", ["--index", "index"]), ("exported", ["--candidates", "pairs.jsonl"])):
        found = json.loads(polyenc("rank", model, *source, stdin=json.dumps(CONTEXT), cwd=stored).out)["results"]
        assert all(0 <= result.pop("confidence") <= 1 for result in found)
        assert found == [pytest.approx(result, abs=1e-4) for result in expected(stored)["ranked"]]
    report = AutoModelForPreTraining.from_pretrained(stored / "pretrain/model", output_loading_info=True)[1]
    assert not report["missing_keys"]
    for name in ("shards", "pretrain", "pretrain/model", "finetune", "finetune/model", "index"):
        polyenc("inspect", stored / name, "--verify")


@pytest.fixture
def stored_2(tmp_path):
    shutil.copytree(FIXTURES / "version-1", tmp_path / "moved")
    return Path(shutil.copytree(FIXTURES / "version-2", tmp_path / "moved", dirs_exist_ok=True))


@pytest.mark.parametrize("name", write_version_2.RUNS)
def test_a_run_of_version_2_resumes_as_it_would_have(stored_2, name):
    ended = polyenc(*write_version_2.command(name, LAST_STEP), cwd=stored_2)
    assert "Continuing from step" in ended.err
    assert losses(stored_2 / name) == pytest.approx(expected(stored_2)["losses"][name], rel=1e-4)


def test_a_run_of_the_dialogue_recipe_of_version_2_keeps_what_that_recipe_gave(stored):
    shutil.copytree(FIXTURES / "version-2-dialogue", stored, dirs_exist_ok=True)
    command = "pretrain dialogue --data shards --size tiny --layers 1 --width 8 --log-steps 1 --out dialogue --steps 4"
    assert "Continuing from step 2" in polyenc(*command.split(), cwd=stored).err
    assert losses(stored / "dialogue") == pytest.approx(expected(stored)["losses"], rel=1e-4)


def test_a_branch_of_version_2_keeps_what_its_recipe_gave_over_its_parents_values(stored, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-2-dialogue", stored, dirs_exist_ok=True))

    def planned(flags=""):
        words = f"pretrain dialogue --from dialogue --size tiny --steps 4 --out branch {flags}".split()
        _, plan, run = prepare_training(parse(words)[1])
        run.check(job := plan())
        return job, run

    # As the earlier recipe did, this gives the branch a batch of its own.
    job, run = planned("--global-batch-tokens 512")
    run.path.mkdir()
    run.begin(job)
    run.confirm(job)
    run.update(settings={key: value for key, value in run.description()["settings"].items() if key != "one_set"})
    assert planned()[0].config.global_batch_tokens == 512


@pytest.mark.parametrize("model", write_version_2.INDEXES)
def test_models_and_indexes_of_version_2_give_the_same_answers(stored_2, model):
    fields = "" if model == "late" else "url"
    found, before = write_version_2.ranked(model, stored_2, "--fields", fields), expected(stored_2)["ranked"][model]
    assert [result.pop("fields", None) for result in found] == [result.pop("fields", None) for result in before]
    assert found == [pytest.approx(result, abs=1e-3) for result in before]
    polyenc("inspect", model, write_version_2.INDEXES[model][0], "--verify", cwd=stored_2)


def test_a_model_of_version_3_gives_the_same_scores():
    scores = Ranker.load(FIXTURES / "version-3/one-prompt").score(write_version_3.CONTEXT, write_version_3.REPLIES)
    assert scores == pytest.approx(expected(FIXTURES / "version-3")["scores"], abs=1e-4)


def test_a_fitted_model_and_its_index_of_version_3_give_the_same_answers():
    found, before = write_version_3.ranked(FIXTURES / "version-3/fitted"), expected(FIXTURES / "version-3/fitted")
    assert [result.pop("fields") for result in found + before] == [{"tenant": "a"}] * 6
    assert found == [pytest.approx(result, abs=1e-3) for result in before]


def test_an_onnx_export_of_version_2_scores_as_its_model():
    onnx, model = (Ranker.load(FIXTURES / "version-3" / name) for name in ("onnx", "fitted/model"))
    texts = write_version_3.TURNS, write_version_3.REPLIES
    assert onnx.score(*texts) == pytest.approx(model.score(*texts), abs=1e-3)


def test_a_run_with_muon_resumes_as_it_would_have(stored):
    shutil.copytree(FIXTURES / "version-3/muon", stored / "muon")
    assert "Continuing from step 2" in polyenc(*write_version_3.MUON.split(), "--steps", 5, cwd=stored).err
    before = json.loads((FIXTURES / "version-3/muon-losses.json").read_text())["losses"]
    assert losses(stored / "muon") == pytest.approx(before, rel=1e-4)


def test_a_newer_format_is_refused(stored):
    commands = {
        "shards/manifest.json": f"{PRETRAIN} --steps 3",
        "pretrain/run.json": f"{PRETRAIN} --steps 3",
        "pretrain/checkpoints/step-2/checkpoint.json": f"{PRETRAIN} --steps 3",
        "finetune/model/polyenc.json": "rank finetune --index index",
        "index/index.json": "rank finetune --index index",
    }
    for name, command in commands.items():
        before = (stored / name).read_text()
        (stored / name).write_text(json.dumps({**json.loads(before), "format_version": 99}))
        assert "Upgrade polyenc" in refusal(*command.split(), cwd=stored)
        (stored / name).write_text(before)


def test_the_fixtures_stay_small():
    assert sum(path.stat().st_size for path in FIXTURES.glob("version-*/**/*") if path.is_file()) < 2_000_000
