"""`Ranker`, evaluate, index, mine and rank on GPUs, against the paper's equations and against the CPU."""

import io
import json
from contextlib import redirect_stderr
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.evaluation.scoring import ModelScorer
from finetune.model import towers
from finetune.ragged import Ragged
from finetune.search import clusters, token_clusters
from finetune.sources import load_model
from finetune.sources.source import StoredModel
from polyenc import Index, Ranker
from tests.corpora import write_lines
from tests.finetune.test_gradients import HEADS, set_up
from tests.finetune.test_ranker import ARCHS, CONTEXTS, REPLIES, plain_scores
from tests.gpu import counters, cuda
from tests.gpu.launches import attention_calls, attention_for, on_gpus, run_commands, simulated_only
from tests.processes import polyenc

pytestmark = pytest.mark.gpu
# Of the largest score, or of 1. With bf16 the poly-encoder would miss the first.
TOLERANCES = {"fp16": 2e-3, "fp32": 2e-5}


def assert_close(scores, expected, precision):
    expected = np.asarray(expected)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=TOLERANCES[precision] * max(1, abs(expected).max()))


def check_scores(runs):
    towers.INFERENCE_TOKENS["cuda"] = 200  # Copies of a text then fall into different passes.
    for run, expected in runs.items():
        for option, precision in (("auto", "fp16"), ("fp32", "fp32")):
            ranker = Ranker.load(run, precision=option)
            with attention_calls() as calls:
                scores, again = ranker.score(CONTEXTS, REPLIES * 2), ranker.score(CONTEXTS, REPLIES * 2)
            assert set(calls) == attention_for(precision) and scores == again
            assert all(parameter.dtype == torch.float32 for parameter in ranker._model.head.parameters())
            first, copies = np.hsplit(np.array(scores), 2)
            assert (first == copies).all()
            assert_close(first, expected, precision)


@pytest.mark.slow
def test_scores_are_the_papers_in_fp16_and_fp32_and_copies_tie(trained):
    on_gpus(1, check_scores, {trained(arch): plain_scores(trained(arch)) for arch in ARCHS})


def check_overflow(run):
    def scores(device):
        stored = load_model(run, "cpu")
        # The two changes cancel, but between them the values are far beyond fp16's 65,504.
        attention = stored.model.towers["candidate"].encoder.layer[0].attention
        attention.self.value.weight *= 2.0**20
        attention.self.value.bias *= 2.0**20
        attention.output.dense.weight /= 2.0**20
        stored.model.for_inference(torch.device(device))
        return [Ranker(stored).score(CONTEXTS, REPLIES) for _ in range(2)]

    with redirect_stderr(io.StringIO()) as err:
        assert_close(scores("cuda"), scores("cpu"), "fp16")
    assert err.getvalue().count("overflows in fp16") == 1


def test_a_model_that_overflows_in_fp16_says_so_and_runs_in_fp32(trained):
    on_gpus(1, check_overflow, trained("poly"))


def check_older_gpu(run, expected, generation, precision):
    cuda.CARD.major = generation
    with attention_calls() as calls:
        assert_close(Ranker.load(run).score(CONTEXTS, REPLIES), expected, precision)
    assert set(calls) == {("efficient", precision)}


@simulated_only
@pytest.mark.parametrize(("generation", "precision"), [(7, "fp16"), (6, "fp32")])
def test_older_gpus_do_without_flash_attention(trained, generation, precision):
    on_gpus(1, check_older_gpu, trained("poly"), plain_scores(trained("poly")), generation, precision)


def check_syncs(runs):
    def syncs(work):
        """For 3 contexts and for 30, after one call for what happens only once."""
        counts = []
        for count in (1, 3, 30):
            counters.reset()
            work(count)
            counts.append(counters.syncs.total())
        assert counts[1] == counts[2] > 0 and "index_add" not in counters.operators, counters.syncs

    poly, cross = map(Ranker.load, runs)
    syncs(lambda count: poly.score([[text] for text in REPLIES[:count]], REPLIES[:2]))
    syncs(lambda count: poly.rank([[text] for text in REPLIES[:count]], REPLIES[:2], rerank=cross))
    examples = ExampleSet.of(Example([f"{row + 3} 4"], [f"{row + 3}"], ["40"]) for row in range(30))

    def spelt(texts):
        tokens = Ragged.from_rows([list(map(int, text.split())) for text in texts])
        return tokens.values, tokens.lengths

    for head in ("turns", "bi", "poly, first", "late", "cross"):
        model = set_up(HEADS[head], 2)[1].for_inference(torch.device("cuda"))
        stored = StoredModel(model, SimpleNamespace(encode_flat=spelt), "")
        syncs(lambda count, stored=stored: list(ModelScorer(stored)(EvaluationSet(examples, limit=count))))


@simulated_only
def test_the_host_does_not_wait_for_each_example(trained):
    on_gpus(1, check_syncs, [trained("poly"), trained("cross")])


@pytest.fixture
def task(tmp_path):
    """Each of CONTEXTS against all REPLIES."""
    rows = ({"context": turns, "response": REPLIES[row], "candidates": REPLIES} for row, turns in enumerate(CONTEXTS))
    return write_lines(tmp_path / "task.jsonl", rows)


def lines_of(text):
    return list(map(json.loads, text.splitlines()))


def scores_in(line):
    """In the order of REPLIES."""
    scores = {result["text"]: result["score"] for result in line["results"]}
    return [scores[text] for text in REPLIES]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_evaluate_gives_the_papers_scores(ranks, trained, task, tmp_path):
    words = ["evaluate", *map(trained, ARCHS), "--data", task, "--rankings"]
    commands = {"fp16": [*words, tmp_path / "fp16"], "fp32": [*words, tmp_path / "fp32", "--precision", "fp32"]}
    expected = {str(trained(arch)): plain_scores(trained(arch)) for arch in ARCHS}
    for precision, ran in on_gpus(ranks, run_commands, commands).items():
        lines = lines_of((tmp_path / precision).read_text())
        assert ran.attention == attention_for(precision) and len(lines) == len(ARCHS) * len(CONTEXTS)
        for line in lines:
            assert_close(scores_in(line), expected[line["model"]][line["example"]], precision)


@pytest.mark.parametrize("arch", ["poly", pytest.param("late", marks=pytest.mark.slow)])
def test_index_rank_and_mine_give_the_papers_scores_with_an_index_from_either_device(trained, task, tmp_path, arch):
    run, replies = trained(arch), write_lines(tmp_path / "replies.jsonl", ({"text": text} for text in REPLIES))
    polyenc("index", run, replies, "--out", tmp_path / "cpu")
    rank = ["rank", run, "--top", len(REPLIES), "--index"]
    commands = {
        "index": ["index", run, replies, "--out", tmp_path / "gpu"],
        "index fp32": ["index", run, replies, "--out", tmp_path / "exact", "--precision", "fp32"],
        "rank": [*rank, tmp_path / "gpu"],
        "rank fp32": [*rank, tmp_path / "cpu", "--precision", "fp32"],
        "rerank": [*rank, tmp_path / "cpu", "--rerank", trained("cross")],
        "mine": [
            "mine",
            run,
            "--data",
            task,
            "--candidates",
            replies,
            "--negatives",
            5,
            "--margin",
            "none",
            "--out",
            tmp_path / "hard",
        ],
    }
    ran = on_gpus(1, run_commands, commands, "".join(f"{json.dumps(turns)}\n" for turns in CONTEXTS))
    for name in commands:
        assert ran[name].attention == attention_for("fp32" if "fp32" in name else "fp16"), name
    poly, cross = plain_scores(run).numpy(), plain_scores(trained("cross"))
    stored = "fp16" if arch == "late" else "fp32"  # The vectors of an index.
    for name, expected, precision in (("rank", poly, "fp16"), ("rank fp32", poly, stored), ("rerank", cross, "fp16")):
        assert_close(list(map(scores_in, lines_of(ran[name].out))), expected, precision)
    for folder, precision in (("gpu", "fp16"), ("exact", stored)):
        found = Ranker.load(run, "cpu").rank(CONTEXTS, Index.open(tmp_path / folder))
        assert_close([[result.score for result in results] for results in found], -np.sort(-poly)[:, :5], precision)
    for row, line in enumerate(lines_of((tmp_path / "hard").read_text())):
        mined = [REPLIES.index(text) for text in line["candidates"] if text != REPLIES[row]]
        assert_close(poly[row, mined], -np.sort(-np.delete(poly[row], row))[:5], "fp16")


def check_approximate_search(run, expected):
    clusters._FEWEST_CANDIDATES = token_clusters._FEWEST_PROPOSALS = 0
    ranker = Ranker.load(run)
    found = ranker.rank(CONTEXTS, ranker.index(REPLIES, approximate=True), top=3, search_share=0.95)
    assert_close([[result.score for result in results] for results in found], expected.topk(3).values, "fp16")


@pytest.mark.parametrize("arch", ["poly", "late"])
def test_approximate_search_takes_its_vectors_from_the_gpu(trained, arch):
    pytest.importorskip("faiss")
    on_gpus(1, check_approximate_search, trained(arch), plain_scores(trained(arch)))
