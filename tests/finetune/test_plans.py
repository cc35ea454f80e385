"""Over combinations of source, data, head, objective, key, recipe and branch, a plan is what was asked for, or a true
refusal. What each should be is worked out here from the manual's rules."""

import json
import random
import shutil
from pathlib import Path

import pytest
import yaml

from polyenc.cli import parse
from polyenc.commands.training import prepare_training
from polyenc_core.errors import UserError
from pretrain.engine.start import checked

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Each source's head, if it has one. The last three are runs, which are branched from too.
SOURCES = {"start": None, "sentence": None, "reranker": "cross", "finetune": "poly", "late": "late", "faq": "bi"}
RUN_DATA = {"finetune": "pairs.jsonl", "late": "pairs.jsonl", "faq": "sheet.jsonl"}
# A key, a value that is not its usual one, and the heads or objectives that use it.
KEYS = [
    ("seed", 3, {"turns", "bi", "poly", "late", "cross"}),
    ("codes", 5, {"poly"}),
    ("code_kind", "first", {"poly"}),
    ("token_width", 3, {"late"}),
    ("reduction", "max", {"turns", "bi", "poly", "cross"}),
    ("hard_negatives", 2, {"objective=in-batch", "objective=cross"}),
    ("drawn_negatives", 3, {"objective=cross"}),
    ("token_dropout", 0.4, {"objective=faq"}),
]
MODEL_KEYS = ("codes", "code_kind", "token_width", "reduction")
TRAINS = {"in-batch": {"turns", "bi", "poly", "late"}, "cross": {"cross"}, "faq": {"bi"}}
RATES = {"turns": 0.005, "bi": 0.01, "poly": 0.02, "late": 0.03, "cross": 0.04}
RECIPES = {"rate.yaml": {"lr": 0.5}, "sections.yaml": {head: {"lr": rate} for head, rate in RATES.items()}}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    for version in ("version-1", "version-2"):
        shutil.copytree(FIXTURES / version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (shutil.copytree("start", Path("sentence")) / "1_Pooling").mkdir()
    Path("sentence/1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    config = shutil.copytree("start", Path("reranker")) / "config.json"  # Planning reads no weights.
    head = {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
    config.write_text(json.dumps(json.loads(config.read_text()) | head))
    for name, keys in RECIPES.items():
        Path(name).write_text(yaml.safe_dump(keys))


def planned(words):
    _, plan, run = prepare_training(parse(["finetune", *words.split(), "--out", "new"])[1])
    return checked(plan, run).config


def expected_model(source, data, arch, objective, key, is_branch):
    if is_branch:
        return arch or SOURCES[source], objective or ("faq" if source == "faq" else "in-batch")
    arch = arch or {"codes": "poly", "code_kind": "poly", "token_width": "late"}.get(key)
    if not arch and not objective and data == "sheet.jsonl" and source in ("start", "sentence", "faq"):
        objective = "faq"
    if not arch:
        # Late interaction has no pooling, so a reduction asks for the next head.
        plain = "turns" if source == "sentence" or (key == "reduction" and source == "start") else "late"
        arch = SOURCES[source] or plain
        arch = (
            arch
            if not objective or arch in TRAINS[objective]
            else {"in-batch": plain, "faq": "bi"}.get(objective, "cross")
        )
    return arch, objective or ("cross" if arch == "cross" else "in-batch")


def test_each_plan_is_what_was_asked_for_or_a_true_refusal():
    rng, outcomes = random.Random(0), set()
    for _ in range(240):
        source, data = rng.choice(list(SOURCES)), rng.choice(["pairs.jsonl", "sheet.jsonl"])
        given_arch, given_objective = rng.choice([None] * 4 + list(RATES)), rng.choice([None] * 6 + list(TRAINS))
        (key, value, users), recipe = rng.choice(KEYS[:1] * 3 + KEYS), rng.choice(["", *RECIPES])
        is_branch = source in RUN_DATA and rng.random() < 0.4
        words = f"--from {source} --steps 9" if is_branch else f"--init {source} --train {data}"
        keys = {"arch": given_arch, "objective": given_objective, key: value}
        words = f"{recipe} {words}" + "".join(f" --set {name}={keys[name]}" for name in keys if keys[name])
        data = RUN_DATA[source] if is_branch else data

        arch, objective = expected_model(source, data, given_arch, given_objective, key, is_branch)
        is_other_model = (arch, objective == "faq") != (SOURCES[source], source == "faq")
        faults = {
            f"objective={objective} trains --arch": arch not in TRAINS[objective],
            f"no use for {'--codes' if key == 'codes' else key}": not {arch, f"objective={objective}"} & users,
            "has contexts of several turns": objective == "faq" and data == "pairs.jsonl",
            "do not fit the 32 positions": is_branch and arch == "cross",  # With the lengths of its parent.
            "A branch keeps the model": is_branch and (is_other_model or key in MODEL_KEYS),
        }
        true_refusals = [message for message, is_true in faults.items() if is_true]
        try:
            config = planned(words)
        except UserError as error:
            assert any(message in str(error) for message in true_refusals), f"{words}: {error}"
            outcomes.add(next(number for number, message in enumerate(faults) if message in str(error)))
            continue
        assert not true_refusals, words
        assert (config.arch, config.objective, getattr(config, key)) == (arch, objective, value), words
        assert config.lr == {"": 5e-4, "rate.yaml": 0.5, "sections.yaml": RATES[arch]}[recipe], words
        outcomes.add((arch, objective))
    assert len(outcomes) >= len(faults) - 1 + sum(map(len, TRAINS.values()))


@pytest.mark.parametrize("run", RUN_DATA)
def test_the_settings_of_a_stored_run_serve_as_a_recipe(run):
    config = planned(f"{run}/config.yaml")
    assert (config.arch, config.faq) == (SOURCES[run], run == "faq")


def test_a_recipes_only_section_chooses_its_head():
    Path("poly.yaml").write_text("poly: {lr: 0.5}")
    config = planned("poly.yaml --init start --train pairs.jsonl")
    assert (config.arch, config.lr) == ("poly", 0.5)


def test_the_papers_recipes_keep_the_papers_models():
    sizes = "--global-batch-size 2 --max-context-tokens 9 --max-candidate-tokens 9"
    config = planned(f"convai2 --init sentence --train pairs.jsonl {sizes}")
    assert config.arch == "poly" and config.code_range == 1
    assert not (config.lexical or config.passages or config.start_competes or config.shared_tower or config.normalize)


def test_a_recipe_cannot_set_a_key_that_the_model_ignores():
    Path("codes.yaml").write_text("codes: 5")
    with pytest.raises(UserError, match=r"no use for --codes\. Leave it out, or choose --arch poly"):
        planned("codes.yaml --arch bi --init start --train pairs.jsonl")
