"""Where the values of `pretrain` and `finetune` come from, and that `--help` and `--dry-run` say so."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from finetune.config import FinetuneConfig
from finetune.plan import UNUSED
from polyenc.cli import main, parse
from polyenc.commands.training import prepare_training
from polyenc_core.errors import UserError
from polyenc_core.settings import Settings, one_of
from pretrain.config import SIZES, PretrainConfig
from pretrain.engine.start import checked
from pretrain.job import RECIPES
from tests.corpora import topic_pairs, write_lines
from tests.fixtures.write import FINETUNE, PRETRAIN
from tests.processes import polyenc

HERE = Path(__file__).parent
# What polyenc 0.1.0 made of each command without `--encoder bert`, but for the warm-up, and for what keeps a sentence
# encoder's vectors.
RECORDED = [json.loads(line) for line in (HERE / "resolved_settings.jsonl").read_text().splitlines()]
BARE = {
    PretrainConfig: "pretrain --data shards --out o",
    FinetuneConfig: "finetune --train pairs.jsonl --init start --out o",
}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE.parent / "fixtures/version-1", tmp_path / "inputs"))


def planned(command):
    _, plan, run = prepare_training(parse(command.split())[1])
    return checked(plan, run)


def write_larger_inputs():
    """Planning reads only the descriptions of a model and of shards, so those alone are enlarged."""
    wide = shutil.copytree("start", Path("wide"))
    edit_json(wide / "config.json", lambda config: config.update(hidden_size=768, max_position_embeddings=512))
    (wide / "1_Pooling").mkdir()
    (wide / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    for name, tokens in (("mids", 20_000_000), ("huge", 9_000_000_000)):

        def enlarge(manifest, tokens=tokens):
            manifest["train"]["tokens"] = manifest["train"]["shards"][0]["blocks"][0][3] = tokens
            manifest["train"]["pairs"] = manifest["train"]["shards"][0]["blocks"][0][2] = tokens // 30
            manifest["counts"]["text_tokens"] = tokens // 2

        edit_json(shutil.copytree("shards", Path(name)) / "manifest.json", enlarge)
    write_lines(Path("few.jsonl"), topic_pairs(12))
    write_lines(Path("mid.jsonl"), topic_pairs(900))
    write_lines(Path("neg.jsonl"), topic_pairs(200, 1, 9))
    write_lines(Path("big.jsonl"), [{"context": f"a {n}", "response": f"b {n}"} for n in range(56_000)])
    Path("convai.txt").write_text("".join(f"1 hi {n}\tyes {n}\t\tno|yes {n}\n" for n in range(600)))


def test_commands_resolve_to_the_recorded_values():
    write_larger_inputs()
    for case in RECORDED:
        resolved = planned(case["command"]).config.model_dump(mode="json")
        assert {key: resolved[key] for key in case["settings"]} == case["settings"], case["command"]


def defaults_in_help(settings, capsys, monkeypatch):
    """The text after each key's `Default:`, or None."""
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main([BARE[settings].split()[0], "--help"])
    entries = (" ".join(entry.split()) for entry in re.split(r"\n(?:  )?(?=\S)", capsys.readouterr().out))
    found = {entry.split()[0]: re.search(r"Default: (.*)\.$", entry) for entry in entries}
    return {key: (match := found[settings.spelling(key)]) and match[1] for key in settings.model_fields}


@pytest.mark.parametrize("settings", BARE)
def test_help_shows_no_default_that_a_run_does_not_use(settings, capsys, monkeypatch):
    job = planned(BARE[settings])
    shown = defaults_in_help(settings, capsys, monkeypatch)
    assert shown["lr"].startswith("auto (") and shown["beta1"] == "0.9"
    for key in shown.keys() - job.given:
        used = getattr(job.config, key)
        if (shown[key] or "").startswith("auto ("):
            assert job.sources[key] in ("rule", UNUSED) or used in (None, [], "auto"), key
            assert planned(f"{BARE[settings]} --set {key}=auto").config.model_dump() == job.config.model_dump()
        elif used is None:  # The help may say in words what happens then.
            assert shown[key] is None or " " in shown[key], key
        else:
            assert shown[key] == (None if used is False or used == [] else str(used)), key


def test_auto_undoes_a_recipes_value_and_is_refused_for_other_keys():
    bare = BARE[PretrainConfig] + " --size tiny"
    config = planned(f"{bare} reddit --lr auto --epochs auto --weights auto").config
    assert (config.lr, config.epochs, config.steps, config.warmup_steps, config.weights) == (2e-3, 10, None, 4000, [])
    with pytest.raises(UserError, match="--seed cannot be 'auto'"):
        planned(f"{bare} --seed auto")


@pytest.mark.parametrize("recipe", ["dialogue", "prose"])
def test_a_recipe_is_the_default_from_scratch_and_marks_every_value(recipe):
    bare = BARE[PretrainConfig]
    for size in SIZES:
        assert (
            planned(f"{bare} {recipe} --size {size}").config.defining()
            == planned(f"{bare} --size {size}").config.defining()
        )
    continued = planned(f"{bare} {recipe} --init start").config
    assert (continued.encoder, continued.embedding_std, continued.objectives) == (None, None, "contrastive")
    assert (continued.optimizer, continued.mask_share) == ("adam", 0.15)
    for line in (RECIPES / f"{recipe}.yaml").read_text().splitlines():
        if re.match(r" *(?!data_kind|extends)\w+: ", line):
            assert re.search("# (MEASURED|CITED)", line), line


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("shards --size tiny --steps 300", {"lr": 8.5e-3, "global_batch_tokens": 2048, "embedding_std": 0.05}),
        ("shards --size mini --steps 1200", {"lr": 3e-3, "global_batch_tokens": 2048, "schedule": "wsd"}),
        ("shards --steps 100000", {"lr": 7.1e-4, "embedding_std": 0.02, "optimizer": "muon", "mask_share": 0.3}),
        ("shards --max-hours 1", {"schedule": "inverse_sqrt", "encoder": "modernbert", "objectives": "contrastive"}),
        ("shards --set optimizer=adam", {"lr": 2e-4}),
        ("shards --set objectives=joint", {"encoder": "bert", "optimizer": "adam", "dropout": 0.1, "lr": 2e-4}),
        ("shards --set objectives=mlm reddit", {"encoder": "bert", "embedding_std": None}),
        ("long", {"encoder": "modernbert", "objectives": "mlm"}),
        ("long shards", {"objectives": "contrastive"}),
    ],
)
def test_a_new_modernbert_follows_its_width_its_length_and_its_data(flags, expected):
    edit_json(
        shutil.copytree("shards", Path("long")) / "manifest.json", lambda it: it["settings"].update(long_texts=True)
    )
    config = planned(f"pretrain --out o --data {flags}").config
    assert {key: getattr(config, key) for key in expected} == expected


def test_the_batch_grows_with_the_square_root_of_the_run():
    write_larger_inputs()
    batches = [planned(f"pretrain --data huge --out o --epochs {n}").config.global_batch_tokens for n in (0.5, 2, 8)]
    assert batches == [2**16, 2**17, 2**18]


def test_the_set_with_the_longest_pairs_decides_whether_a_step_has_enough_negatives(capsys):
    def lengthen(manifest):
        train = manifest["train"]
        train["tokens"] = train["shards"][0]["blocks"][0][3] = 100 * train["pairs"]

    edit_json(shutil.copytree("shards", Path("wordy")) / "manifest.json", lengthen)
    command = "pretrain --data shards wordy --weights 20 1 --size tiny --out o"
    assert planned(command).config.global_batch_tokens == 4096
    planned(f"{command} --global-batch-tokens 2000").describe()
    assert "only about 20 pairs" in capsys.readouterr().err


def test_fine_tuning_follows_how_its_encoder_was_pretrained():
    pretrain = "pretrain dialogue --data shards --out chat --size tiny --steps 1 --global-batch-tokens 200 --lr 1e-9"
    assert "which are each other's negatives" in polyenc(*pretrain.split(), "--loader-workers", 0).err
    embeddings = load_file("chat/model/model.safetensors")["model.embeddings.tok_embeddings.weight"]
    assert embeddings.std() == pytest.approx(0.05, rel=0.05)
    continued = planned("pretrain --init chat --data shards --out o").config
    assert (continued.objectives, continued.one_set) == ("contrastive", True)
    pair = json.loads(Path("shards/manifest.json").read_text())["max_tokens"]

    def resolved(words="--arch poly"):
        config = planned(f"finetune {words} --train pairs.jsonl --init chat --out o").config
        keys = "shared_tower", "max_context_tokens", "normalize", "code_range", "freeze_embeddings"
        return tuple(getattr(config, key) for key in keys)

    assert planned("finetune --train pairs.jsonl --init chat --out o").config.arch == "turns"
    assert resolved() == (True, 2 * pair, True, 0.1, False)
    assert resolved("convai2 --global-batch-size 2") == (False, 360, True, 1, False)
    edit_json(Path("chat/model/polyenc.json"), lambda origin: origin.update(tokens=10**10))
    assert resolved() == (True, 2 * pair, True, 0.1, True)
    edit_json(Path("chat/model/polyenc.json"), lambda origin: origin.update(tokens=1, settings={"encoder": None}))
    assert resolved() == (True, 360, True, 0.1, True)


def test_a_dry_run_names_the_source_of_each_value():
    Path("my.yaml").write_text("save_minutes: 5\nlog_steps: 7\nlr: auto\n")
    out = polyenc(*FINETUNE.split(), "my.yaml", "--dry-run").out
    rows = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in out.splitlines())
    assert rows["log_steps: 1"] == rows["warmup_steps: 0"] == "flag or --set"
    assert rows["save_minutes: 5.0"] == "recipe"
    assert rows["lr: 0.0005"] == rows["patience: 6"] == "stored run"
    assert rows["epochs: 18.0"].startswith("rule: 4, or up to 20") and rows["nproc: auto"].startswith("rule: one for")
    assert rows["keep_checkpoints: 3"] == "default"
    assert {row.split(":")[0] for row in rows} >= FinetuneConfig.model_fields.keys()


@pytest.mark.parametrize(
    ("command", "newer_key", "declared"),
    [(PRETRAIN, "warmup_steps", 4000), (FINETUNE, "freeze_embeddings", False)],
)
def test_a_stored_run_keeps_the_defaults_that_it_began_with(command, newer_key, declared):
    assert getattr(planned(command).config, newer_key) != declared

    def as_from_an_older_version(run):
        run["settings"].update(lr=0.123, beta2=0.5)
        del run["settings"][newer_key], run["settings"]["beta1"]

    edit_json(Path(command.split()[0], "run.json"), as_from_an_older_version)
    config = planned(f"{command} --lr auto").config
    assert (config.lr, config.beta2, config.beta1, getattr(config, newer_key)) == (0.123, 0.5, 0.9, declared)
    assert planned(f"{command} --overwrite").config.lr == 5e-4


@pytest.mark.parametrize("command", [PRETRAIN, FINETUNE])
def test_only_a_new_run_sums_its_gradients_in_fp32(command):
    assert [planned(command + flag).config.reduce_in_fp32 for flag in ("", " --overwrite")] == [False, True]


def test_a_key_takes_the_rows_that_its_table_has_when_it_is_used():
    table = {"first": 1}

    class Base(Settings):
        row: str = one_of(table, "first", "A row.")

    class Derived(Base):
        row: str = Base.with_default("row", "second")

    table["second"] = 2
    assert Base.build({"row": "second"}).row == Derived.build({}).row == "second"
    with pytest.raises(UserError, match="row cannot be 'third': choose one of first, second"):
        Derived.build({"row": "third"})
