"""`mine` against the model's scores of every candidate."""

from dataclasses import replace

import numpy as np
import pytest

from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.evaluation import mining
from finetune.model.vectors import CandidateVectors
from finetune.search import clusters, token_clusters
from finetune.sources import load_model
from polyenc import Ranker
from tests.corpora import topic_pairs


def examples_of(count):
    return [Example(row["context"], [row["response"]]) for row in topic_pairs(count, 6)]


def mined(stored, examples, *arguments):
    return [example.negatives for example in mining.with_hard_negatives(stored, ExampleSet.of(examples), *arguments)]


@pytest.mark.parametrize("arch", ["poly", "late"])
def test_a_context_whose_best_candidates_are_all_right_gets_the_next(trained, arch):
    stored, examples = load_model(trained(arch)), examples_of(40)
    ranked = [own.text for own in Ranker(stored).rank("cats", [example.responses[0] for example in examples], top=40)]
    examples += [Example(["cats"], [text]) for text in ranked[:25]]
    assert mined(stored, examples, 3, 1)[40:] == [ranked[26:29]] * 25


@pytest.mark.parametrize("arch", ["bi", "poly", "late"])
def test_past_a_bound_few_candidates_are_scored_and_most_of_the_best_are_found(trained, arch, monkeypatch):
    for module, name, value in [
        (mining, "_SCANNED_TOGETHER", 0),
        (mining, "_SCANNED_BY_EACH", 100),
        (mining, "_RESCORED", 100),
        (clusters, "_FEWEST_CANDIDATES", 0),
        (clusters, "_FEWEST_PROPOSALS", 0),
        (token_clusters, "_FEWEST_PROPOSALS", 0),
    ]:
        monkeypatch.setattr(module, name, value)
    stored, examples, scored, select = load_model(trained(arch)), examples_of(400), [], CandidateVectors.take
    best_of_all = mined(stored, examples, 3, 0, None, 1)
    monkeypatch.setattr(
        CandidateVectors, "take", lambda vectors, rows: scored.append(len(rows)) or select(vectors, rows)
    )
    found = mined(stored, examples, 3, 0)
    assert len(scored) == 1 + len(examples) and np.mean(scored[1:]) < 0.6 * len(examples)
    assert np.mean([len(set(own) & set(best)) / 3 for own, best in zip(found, best_of_all, strict=True)]) > 0.75
    assert found == mined(stored, examples, 3, 0)


@pytest.mark.parametrize("margin", [None, 0.05])
def test_long_texts_that_differ_only_in_spaces_are_one_candidate(trained, margin):
    stored, examples = load_model(trained("bi")), examples_of(40)
    stored = replace(stored, answers=replace(stored.answers, passages=True))
    long = " ".join(example.responses[0] for example in examples)
    assert len(stored.split([long])[0]) > 1
    same, spaced = (
        mined(stored, [Example(["cats"], [long]), Example(["trains"], [copy]), *examples], 3, 0, margin)
        for copy in (long, long.replace(" ", "  "))
    )
    assert spaced == same
