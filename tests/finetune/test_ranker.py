import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from finetune.model.heads import HEADS
from finetune.model.heads.head import ContextVectors
from finetune.model.vectors import CandidateVectors
from finetune.ragged import save_arrays
from finetune.search import scoring as exact
from finetune.search.clusters import Clusters
from finetune.search.records import Records
from polyenc import Index, Ranker, UserError
from tests.corpora import topic_pairs
from tests.finetune import paper
from tests.processes import refusal

ARCHS = tuple(HEADS)
POLY = HEADS["poly"].scoring
CONTEXTS = [
    ["we like cats"],
    ["i see the old trains", " ".join(["you want many new trains today often here"] * 3), "some good trains"],
]
REPLIES = list(dict.fromkeys(row["response"] for row in topic_pairs(40, seed=5)))


@pytest.fixture(scope="module")
def ranker(trained):
    return Ranker.load(trained("poly"))


def plain_scores(run):
    """Of CONTEXTS and REPLIES, by the paper's equations on Hugging Face's own towers."""
    folder = run / "model"
    description, head = json.loads((folder / "polyenc.json").read_text()), load_file(folder / "head.safetensors")
    head_config = description["design"] | {"turn_weights": description.get("answers", {}).get("turn_weights")}
    loaded = [
        AutoModel.from_pretrained(folder / name, output_loading_info=True)
        for name in ("context", "candidate")
        if (folder / name).exists()
    ]
    assert not any(report["missing_keys"] for _, report in loaded)
    towers, tokenizer = [tower.eval() for tower, _ in loaded], AutoTokenizer.from_pretrained(folder / "context")
    s = tokenizer.cls_token_id
    contexts = [tokenizer("\n".join(turns), add_special_tokens=False).input_ids[-24:] for turns in CONTEXTS]
    labels = [tokenizer(text, add_special_tokens=False).input_ids[:12] for text in REPLIES]
    with torch.no_grad():
        if HEADS[head_config["arch"]].reads_pairs:
            pairs = ([[s, *context, s, s, *label, s] for label in labels] for context in contexts)
            segments = ([[0] * (len(context) + 2) + [1] * (len(label) + 2) for label in labels] for context in contexts)
            return torch.stack(
                [paper.cross_scores(towers[0], head, head_config, *both) for both in zip(pairs, segments, strict=True)]
            )
        sides = [[[s, *own, s] for own in side] for side in (contexts, labels)]
        if head_config["layout"].get("turns"):
            turns = (tokenizer(context, add_special_tokens=False).input_ids for context in CONTEXTS)
            sides[0] = [[[s, *turn[-24:], s] for turn in context] for context in turns]
        return paper.dual_scores(towers, head, head_config, *sides)


def index_of(vectors, clusters=None):
    return Index(Records.of({row: str(row) for row in range(len(vectors))}, False), vectors, "model", clusters, "test")


def is_mapped(index):
    address = index.vectors.rows.data_ptr()
    spans = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if "vectors.npy" in line
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("arch", ARCHS)
def test_scores_are_the_papers_on_unmodified_towers(trained, arch):
    ranker, expected = Ranker.load(trained(arch)), plain_scores(trained(arch))
    assert np.allclose(ranker.score(CONTEXTS, REPLIES), expected, atol=1e-4)
    # A score does not depend on what shares its batch.
    assert ranker.score("we like cats", REPLIES[3:4]) == pytest.approx(expected[0, 3:4].tolist(), abs=1e-4)
    ranked = ranker.rank(CONTEXTS, ranker.index(REPLIES), top=4)
    assert [[result.id for result in results] for results in ranked] == expected.topk(4).indices.tolist()
    assert [result.text for result in ranker.rank(CONTEXTS[1], REPLIES, top=4)] == [result.text for result in ranked[1]]


@pytest.mark.parametrize("codes", [1, 5])
def test_pruned_search_in_blocks_finds_the_two_attentions_best(monkeypatch, codes):
    monkeypatch.setattr(exact, "_BLOCK_FLOATS", {"cpu": 700})
    monkeypatch.setattr(exact, "_VECTORS_AT_ONCE", 10)
    torch.manual_seed(0)
    contexts, candidates, counts = torch.randn(5, codes, 8), torch.randn(1003, 8), torch.randint(1, codes + 1, (5,))
    plain = torch.stack(
        [paper.second_attention(own[:count], candidates) for own, count in zip(contexts, counts, strict=True)]
    )
    for top, scoring in itertools.product((1, 10, 1003), (POLY, dataclasses.replace(POLY, mean_of_products=None))):
        found = exact.exact_search(scoring, ContextVectors(contexts, counts), CandidateVectors(candidates), top)
        assert torch.allclose(found.scores, plain.topk(top).values, atol=1e-5)
        assert torch.allclose(plain.gather(1, found.rows), found.scores, atol=1e-5)


@pytest.mark.parametrize(("width", "codes"), [(16, 3), (15, 1), (30, 3), (768, 3)])
def test_approximate_search_gives_exact_scores_from_a_share_of_the_candidates(tmp_path, width, codes):
    torch.manual_seed(0)
    topics = torch.randn(60, width) * 4 / width**0.5
    candidates = topics.repeat(100, 1) + torch.randn(6000, width) / width**0.5
    save_arrays(Clusters.of(vectors := CandidateVectors(candidates)), tmp_path)
    clusters, context = Clusters.open(tmp_path, vectors), topics[:codes]
    plain = paper.second_attention(context, candidates).topk(10)
    assert len(clusters._proposals(context, 10, 0.2)) <= 1000
    index = index_of(vectors, clusters)
    found = index.search(POLY, ContextVectors(context[None]), 10, fraction=0.2)
    assert found.rows[0].tolist() == plain.indices.tolist()
    assert torch.allclose(found.scores[0], plain.values, atol=1e-4)
    assert index.search(POLY, ContextVectors(context[None]), 6000, fraction=0.01).rows.unique().numel() == 6000
    for name, damage in (("members", lambda a: a + 1), ("members.bounds", np.flip), ("codes", lambda a: a[:, 1:])):
        whole = np.load(tmp_path / f"{name}.npy")
        np.save(tmp_path / f"{name}.npy", damage(whole))
        with pytest.raises(ValueError, match="do not match"):
            Clusters.open(tmp_path, vectors)
        np.save(tmp_path / f"{name}.npy", whole)


def test_ids_duplicates_thresholds_and_reranking(ranker, trained):
    index = ranker.index({"a": "cats", "b": " cats ", 7: "dogs\nand more"})
    results = ranker.rank("cats", index, top=99)
    assert {(result.id, result.text) for result in results} == {("a", "cats"), ("b", "cats"), (7, "dogs\nand more")}
    assert len(ranker.rank("cats", ["cats", " cats "])) == 1
    assert ranker.rank("cats", index, min_score=results[0].score) == [r for r in results if r.text == results[0].text]
    assert ranker.rank("cats", index, min_score=1e9) == []
    cross, best = Ranker.load(trained("cross")), [result.text for result in ranker.rank("cats", REPLIES, top=8)]
    reranked = ranker.rank("cats", REPLIES, top=3, rerank=cross, rerank_top=8)
    assert [result.text for result in reranked] == [result.text for result in cross.rank("cats", best, top=3)]
    for second in (cross, ranker):
        for turns, results in zip(CONTEXTS, ranker.rank(CONTEXTS, REPLIES, rerank=second, rerank_top=8), strict=True):
            alone = second.score(turns, [result.text for result in results])
            assert [result.score for result in results] == pytest.approx(alone, abs=1e-4)


def test_threads_get_the_answers_of_one(ranker):
    index = ranker.index(REPLIES)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: ranker.rank(text, index), REPLIES)) == [
            ranker.rank(text, index) for text in REPLIES
        ]


def test_odd_input_has_a_defined_result(ranker, trained, monkeypatch):
    assert ranker.score("hi", []) == Ranker.load(trained("cross")).score("hi", []) == []
    with pytest.raises(UserError, match="auto or fp32"):
        Ranker.load(trained("poly"), precision="int8")
    tokenizer, seen = ranker._stored.tokenizer, []
    typed = ranker._model.text_format.tokenize(tokenizer, ["[S] [MASK] [PAD]"]).as_turns.values
    assert not set(typed) & set(tokenizer.special_ids)
    encode = tokenizer.encode_flat
    monkeypatch.setattr(tokenizer, "encode_flat", lambda texts: seen.extend(map(len, texts)) or encode(texts))
    head, tail = "we like the cats " * 20, "you see dogs " * 20
    huge = head + "x" * 5_000_000 + " " + tail
    assert ranker.score(huge, [huge]) == ranker.score(tail, [head])
    assert max(seen) < 2000
    assert len(ranker.rank("\ud800", ["\udfff", "\x00"])) == 2
    for context, candidates, message in [
        ("", ["a"], "empty"),
        ([], ["a"], "empty"),
        (None, ["a"], "string"),
        ("a", [], "no candidates"),
        ("a", "text", "list"),
        ("a", ["b", " "], "Candidate 1"),
    ]:
        with pytest.raises(UserError, match=message):
            ranker.rank(context, candidates)
    with pytest.raises(UserError, match="top"):
        ranker.rank("a", ["b"], top=0)


def test_a_stored_index_is_mapped_and_serves_only_its_model(ranker, trained, tmp_path):
    index = ranker.index(REPLIES, approximate=True)
    index.save(tmp_path / "index")
    opened = Index.open((tmp_path / "index").rename(tmp_path / "moved"))
    assert is_mapped(opened)
    moved = Ranker.load(shutil.copytree(trained("poly") / "model", tmp_path / "model"))
    assert moved.rank("cats", opened) == ranker.rank("cats", index)
    with pytest.raises(UserError, match="another model"):
        Ranker.load(trained("bi")).rank("cats", opened)


def test_damage_is_named(ranker, trained, tmp_path):
    def cut(path):
        path.write_bytes(path.read_bytes()[:-40])

    def flip(path):
        path.write_bytes(path.read_bytes()[:-8] + b"\xff" * 8)

    def newer(path):
        path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))

    ranker.index(REPLIES).save(tmp_path / "index")
    cases = [
        ("index", "vectors.npy", cut, "damaged"),
        ("index", "vectors.npy", flip, "damaged"),
        ("index", "records.npy", flip, "damaged"),
        ("index", "index.json", cut, "damaged"),
        ("index", "index.json", newer, "Upgrade"),
        ("model", "candidate/model.safetensors", flip, "damaged"),
        ("model", "head.safetensors", lambda path: path.unlink(), "damaged"),
        ("model", "context/tokenizer.json", cut, "damaged"),
        ("model", "context/config.json", cut, "Cannot load"),
        ("model", "polyenc.json", newer, "Upgrade"),
    ]
    for number, (kind, name, damage, message) in enumerate(cases):
        copy = shutil.copytree(
            tmp_path / "index" if kind == "index" else trained("poly") / "model", tmp_path / str(number)
        )
        damage(copy / name)
        with pytest.raises(UserError, match=message):
            ranker.rank("cats", Index.open(copy), top=99) if kind == "index" else Ranker.load(copy)


def test_a_strangers_model_cannot_name_code_pickles_or_other_files(trained, small_encoder, task_files, tmp_path):
    outside = str(tmp_path / "config.1.0.json")
    cases = [
        ("config.json", {"attn_implementation": "someone/kernel"}, "download a kernel"),
        ("config.json", {"text_config": {"attn_implementation": {"": "someone/kernel"}}}, "download a kernel"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "may be a pickle"),
        ("config.json", {"configuration_files": [outside]}, "read another file"),
        ("tokenizer_config.json", {"vocab": outside}, "read another file"),
        ("model.safetensors.index.json", {"weight_map": {"w": "w.bin"}}, "no safetensors beside it"),
        ("model.safetensors.index.json", {"weight_map": {"w": "../w.safetensors"}}, "no safetensors beside it"),
        ("adapter_config.json", {}, "adds an adapter"),
    ]

    def altered(model, name, keys):
        copy = shutil.copytree(model, tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        path = Path(copy, name)
        path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **keys}))
        return copy

    for name, keys, message in cases:
        with pytest.raises(UserError, match=message):
            Ranker.load(altered(trained("poly") / "model", f"candidate/{name}", keys))
        words = ("--train", task_files[0], "--init", altered(small_encoder, name, keys), "--out", tmp_path / "run")
        assert message in refusal("finetune", *words, env={"HF_HUB_OFFLINE": "1"})
    plain = altered(trained("poly") / "model", "context/config.json", {"attn_implementation": "eager"})
    assert Ranker.load(plain).score("cats", REPLIES) == Ranker.load(trained("poly")).score("cats", REPLIES)


@pytest.mark.slow
def test_ranking_imports_neither_the_engine_nor_deepspeed(trained):
    code = "import sys; from polyenc import Ranker; Ranker.load(sys.argv[1]).rank('a', ['b']); print(*sys.modules)"
    ended = subprocess.run(
        [sys.executable, "-c", code, trained("poly")], capture_output=True, text=True, timeout=200, check=True
    )
    assert "torch" in ended.stdout.split()
    assert not {"deepspeed", "pretrain.engine"} & set(ended.stdout.split())


def test_a_dict_is_scored_by_its_values(ranker):
    assert ranker.score("hi", dict(zip("ab", REPLIES, strict=False))) == ranker.score("hi", REPLIES[:2])


class Frame(list):
    """A DataFrame gives its columns' names when iterated."""

    columns = ("question", "answer")


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"candidates": Frame(Frame.columns)}, "Give the column"),
        ({"candidates": None}, "candidates must be a list"),
        ({"rerank_top": "5"}, "whole numbers"),
        ({"min_score": "0"}, "min_score must be a number"),
        ({"search_share": None}, "search_share must be a number"),
        ({"rerank": "my-cross-encoder"}, "rerank must be a Ranker"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(ranker, wrong, cause):
    with pytest.raises(UserError, match=cause):
        ranker.rank("hi", **{"candidates": REPLIES, **wrong})


def test_a_url_is_never_a_folders_name(ranker, tmp_path):
    ranker.index(REPLIES).save((tmp_path / "my index").as_uri())
    assert Index.open(tmp_path / "my index").texts() == REPLIES
    with pytest.raises(UserError, match="A path must be a string"):
        Index.open(None)
    assert "is a URL" in refusal("index", "model", "replies.txt", "--out", "gs://bucket/index", cwd=tmp_path)


def test_an_index_that_is_being_replaced_opens_whole(tmp_path):
    versions = [
        Index.of(Records.of({0: str(n)}, False), CandidateVectors(n * torch.ones(1, 4)), "model", False)
        for n in range(2)
    ]
    versions[0].save(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        saving, seen = pool.submit(lambda: [versions[n % 2].save(tmp_path) for n in range(1, 40)]), set()
        while not saving.done():
            index = Index.open(tmp_path)
            seen.add((index.texts()[0], float(index.vectors.rows[0, 0])))
        saving.result()
    assert seen and seen <= {("0", 0.0), ("1", 1.0)}


def test_writing_into_its_files_does_not_change_a_loaded_model(tmp_path, trained):
    folder = shutil.copytree(trained("poly") / "model", tmp_path / "model")
    ranker = Ranker.load(folder)
    before = ranker.score("we like cats", ["good cats", "old dogs"])
    for path in folder.rglob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert ranker.score("we like cats", ["good cats", "old dogs"]) == before
