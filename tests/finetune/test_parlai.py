"""`polyenc import-parlai`, and the reader of ParlAI's dialog format, against ParlAI itself."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.search.ranker import Ranker
from finetune.sources.parlai.models import import_model
from polyenc_core.errors import UserError
from shards.tokenizer import TextTokenizer
from tests.corpora import TOPICS, sentence, topic_pairs, write_lines
from tests.finetune import parlai_agents
from tests.finetune.test_starting_models import at_step_zero
from tests.needs import skip_unless
from tests.processes import on_ranks, polyenc, refusal

_RNG = random.Random(0)
LINES = [f"{sentence(_RNG, topic)}, it's 42!\n{sentence(_RNG, topic)} λόγος" for topic in TOPICS * 20]
CONTEXTS = [["We like cats."], ["you see old trains", "it's 42!", "good"], ["many dogs " * 20, "we see zebras"]]
# Their lengths lie on both sides of the limit.
CANDIDATES = ["Good, old cats!", "qq 猫", *(" ".join(["we"] * count) for count in range(5, 11))]
TEXTS = [
    *LINES[:20],
    *("".join(_RNG.choices("aeiolstdcgrnyk  ,_4", k=40)) for _ in range(300)),
    *"ΛΌΓΟΣ İstanbul Straße naïve x² 猫が好き 😀 a@@ b</w> __unk__ don't".split(),  # noqa: SIM905
]
POLY, BI, CROSS = (f"transformer/{name}encoder" for name in ("poly", "bi", "cross"))
IMPORTED = {
    "poly": {"model": POLY, "poly_n_codes": 5},
    "n_first": {"model": POLY, "polyencoder_type": "n_first", "poly_n_codes": 8, "reduction_type": "first"},
    "bi": {"model": BI},
    "cross": {"model": CROSS, "reduction_type": "first"},
    "other options": {
        "model": BI, "normalize_sent_emb": True, "embeddings_scale": True, "activation": "relu", "n_segments": 0,
        "learn_positional_embeddings": False, "share_word_embeddings": True,
    },
}  # fmt: skip
REFUSED = {
    "cand_encoder": {"model": BI, "share_encoders": True},
    "--variant 'prelayernorm'": {"model": POLY, "variant": "prelayernorm"},
    "--poly-attention-type 'sqrt'": {"model": POLY, "poly_attention_type": "sqrt"},
}


def in_parlai(function, *args):
    skip_unless(os.environ.get("POLYENC_PARLAI"), "POLYENC_PARLAI does not name a folder with ParlAI; see .ci/run")
    return on_ranks(1, function, *args)[0]


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """The folder of ParlAI's models, and what ParlAI computes with them."""
    folder = tmp_path_factory.mktemp("parlai")
    return folder, in_parlai(parlai_agents.write_models, folder, LINES, IMPORTED | REFUSED, CONTEXTS, CANDIDATES, TEXTS)


def assert_scores(ranker, expected):
    for turns, own in zip(CONTEXTS, expected, strict=True):
        assert ranker.score(turns, CANDIDATES) == pytest.approx(own, abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPORTED)
def test_a_model_ranks_and_trains_further_with_parlais_scores(agents, tmp_path, capsys, name):
    folder, theirs = agents
    import_model(folder / name / "model", tmp_path / "init", False)
    assert "warning" not in capsys.readouterr().err
    assert_scores(Ranker.load(tmp_path / "init"), theirs["scores"][name])
    write_lines(tmp_path / "pairs.jsonl", topic_pairs(40))
    assert_scores(at_step_zero(tmp_path)[0], theirs["scores"][name])


@pytest.mark.slow
def test_the_command_gives_parlais_token_ids(agents, tmp_path):
    (folder, theirs), out = agents, tmp_path / "out"
    polyenc("import-parlai", folder / "poly/model", "--out", out)
    tokenizer = TextTokenizer.read(out / "context")
    known = len((folder / "poly/model.dict").read_text().splitlines())
    found = [[token if token < known else tokenizer.unknown_id for token in own] for own in tokenizer.encode(TEXTS)]
    assert dict(zip(TEXTS, found, strict=True)) == dict(zip(TEXTS, theirs["ids"], strict=True))
    assert tokenizer.size > known
    assert not {0, 1} & set(tokenizer.encode(["__null__ __start__"])[0]), "Unlike in ParlAI, a user's text stays text."
    assert AutoTokenizer.from_pretrained(out / "context")(TEXTS[0]).input_ids == [1, *theirs["ids"][0], 1]
    assert "already finished" in polyenc("import-parlai", folder / "poly", "--out", out).err
    assert "--overwrite" in refusal("import-parlai", folder / "bi", "--out", out)
    assert "ranker" in polyenc("inspect", out, "--verify").out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poly", "bi"])
def test_a_pretrained_model_becomes_an_encoder(agents, tmp_path, task_files, name):
    """The released ones hold one encoder twice, and no codes."""
    copy = shutil.copytree(agents[0] / name, tmp_path / "pretrained") / "model"
    context, candidate = {"poly": ("encoder_ctxt.", "encoder_cand."), "bi": ("context_encoder.", "cand_encoder.")}[name]
    own = {key: value for key, value in torch.load(copy)["model"].items() if key.startswith(context)}
    torch.save({"model": own | {key.replace(context, candidate): value for key, value in own.items()}}, copy)
    import_model(copy, tmp_path / "encoder", False)
    import_model(agents[0] / name, tmp_path / "ranker", False)
    encoder, tower = (AutoModel.from_pretrained(tmp_path / part).state_dict() for part in ("encoder", "ranker/context"))
    assert all(torch.equal(value, tower[key]) for key, value in encoder.items())
    if name == "poly":
        words = ("--train", task_files[1], "--steps", 2, "--global-batch-size", 8, "--out", tmp_path / "run")
        polyenc("finetune", "--init", tmp_path / "encoder", "--arch", "poly", *words)
        layout = json.loads((tmp_path / "run/model/polyenc.json").read_text())["design"]["layout"]
        assert layout["special"]["separator"] in agents[1]["ids"][0] and layout["special"]["separator"] > 2


@pytest.mark.slow
def test_older_files_are_read(agents, tmp_path):
    folder, theirs = agents
    copy = shutil.copytree(folder / "poly", tmp_path / "old") / "model"
    in_parlai(parlai_agents.save_as_in_2019, folder / "poly/model", copy)
    import_model(copy, tmp_path / "out", False)
    assert_scores(Ranker.load(tmp_path / "out"), theirs["scores"]["poly"])


@pytest.mark.slow
@pytest.mark.parametrize("cause", REFUSED)
def test_a_model_that_would_score_otherwise_is_refused(agents, tmp_path, cause):
    with pytest.raises(UserError, match=cause):
        import_model(agents[0] / cause, tmp_path / "out", False)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "cause"),
    [("", "damaged"), (".opt", "no ParlAI options"), (".dict", "its dictionary"), (".dict.codecs", "other merges")],
)
def test_a_file_that_is_cut_short_is_refused(agents, tmp_path, suffix, cause):
    path = shutil.copytree(agents[0] / "poly", tmp_path / "cut") / f"model{suffix}"
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"\n", len(content) // 2)])
    with pytest.raises(UserError, match=cause):
        import_model(path.parent, tmp_path / "out", False)


@pytest.mark.slow
def test_what_parlai_writes_is_read(tmp_path):
    messages = [
        {"text": "your persona: a|b\nhi\tthere: you", "labels": ["one|two", "3"], "episode_done": False, "id": "x",
         "label_candidates": ["no", "one|two", "3", "a\nb"], "reward": 1},
        {"text": "labels: more", "labels": ["café 猫"], "episode_done": True, "topic": "a\tb"},
        {"text": "again", "eval_labels": ["yes"], "episode_done": True},
    ]  # fmt: skip
    in_parlai(parlai_agents.write_dialogues, tmp_path / "task.txt", messages)
    found = [(e.context, e.responses, e.negatives) for e in read_examples(str(tmp_path / "task.txt"), TaskOptions())]
    opening = ["your persona: a|b", "hi there: you"]
    assert found == [
        (opening, ["one|two", "3"], ["no", "a b"]),
        ([*opening, "one|two", "labels: more"], ["café 猫"], []),
        (["again"], ["yes"], []),
    ]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


@pytest.mark.parametrize("where", ["zip", "older format", "options"])
def test_no_code_in_a_file_is_run(tmp_path, where):
    model, content = tmp_path / "model", {"model": MakesAFolder(tmp_path / "made")}
    torch.save(content, model, _use_new_zipfile_serialization=where == "zip")
    with pytest.raises(UserError, match=r"model\.opt.*beside it"):
        import_model(model, tmp_path / "out", False)
    for suffix in (".opt", ".dict", ".dict.codecs"):
        Path(f"{model}{suffix}").write_bytes(pickle.dumps(content) if where == "options" else b"{}")
    with pytest.raises(UserError, match=r"os\.makedirs, and polyenc runs no code"):
        import_model(model, tmp_path / "out", False)
    assert not (tmp_path / "made").exists() and not (tmp_path / "out").exists()
