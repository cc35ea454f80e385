"""A head from outside the source: the manual's example, through the real commands."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from polyenc.cli import main
from tests.corpora import write_lines
from tests.finetune import paper
from tests.finetune.test_ranker import REPLIES
from tests.polyenc.test_manual import blocks
from tests.processes import refusal, started, wait_for_all


def with_the_manuals_head(commands):
    (example,) = (code for code in blocks("docs/architecture.md", "python") if "HEADS[" in code)
    exec(example, {})
    return [main(list(map(str, words))) for words in commands]


def plain_scores(model, context):
    scale = json.loads((model / "polyenc.json").read_text())["design"]["output_scale"]
    stretch, tokenizer = (
        load_file(model / "head.safetensors")["stretch"],
        AutoTokenizer.from_pretrained(model / "context"),
    )
    assert stretch.std() > 0

    def vectors(tower, texts):
        tokens = tokenizer(texts, add_special_tokens=False).input_ids
        wrapped = [[tokenizer.cls_token_id, *own, tokenizer.cls_token_id] for own in tokens]
        outputs = paper.outputs_of(AutoModel.from_pretrained(model / tower), wrapped)
        return scale * stretch * torch.stack([own.mean(0) for own in outputs])

    return -(vectors("context", [context]) - vectors("candidate", REPLIES)).square().sum(1).detach()


def test_a_row_alone_adds_a_head_to_every_command(small_encoder, task_files, tmp_path):
    run, index = tmp_path / "run", tmp_path / "index"
    replies = write_lines(tmp_path / "replies.jsonl", ({"text": text} for text in REPLIES))
    finetune = [
        "finetune", "--train", task_files[0], "--valid", task_files[1], "--init", small_encoder, "--out", run,
        "--arch", "distance", "--steps", 3, "--zero-stage", 3,
    ]  # fmt: skip
    with started(with_the_manuals_head, [finetune], ranks=2) as children:
        ended = wait_for_all(children)
    assert [rank.value for rank in ended] == [[0], [0]], ended[0].err
    assert json.loads((run / "model/polyenc.json").read_text())["settings"]["global_batch_size"] == 32

    commands = [
        ["evaluate", run, "--json"],
        ["index", run, replies, "--out", index, "--approximate"],
        ["index", run, replies, "--out", index],
        ["rank", run, "--index", index, "--top", 4],
    ]
    with started(with_the_manuals_head, commands, stdin="we like cats\n") as (child,):
        ended = child.wait()
    assert ended.value == [0, 2, 0, 0] and "Make an exact index" in ended.err, ended.err
    evaluation, answer = map(json.loads, ended.out.splitlines())
    best = json.loads((run / "model/polyenc.json").read_text())["validation"]
    assert evaluation["mrr"] == pytest.approx(best["mrr"], abs=0.01)
    expected = plain_scores(run / "model", "we like cats").topk(4)
    assert [result["text"] for result in answer["results"]] == [REPLIES[row] for row in expected.indices]
    assert [result["score"] for result in answer["results"]] == pytest.approx(expected.values.tolist(), abs=1e-3)

    # Without the row, it is never taken for another head.
    assert "no head 'distance'" in refusal("rank", run, "--index", index)
    assert "no head 'distance'" in refusal("export", run, "--out", tmp_path / "export")
    assert "bi, poly, late, cross" in refusal(*finetune)
