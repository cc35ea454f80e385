"""A head from outside the source: the manual's example, through the real commands."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from polyenc import Ranker
from polyenc.cli import main
from pretrain.engine.saving.run_folder import read_log
from tests.corpora import topic_pairs, write_lines
from tests.finetune import paper
from tests.finetune.test_ranker import REPLIES
from tests.polyenc.test_manual import blocks
from tests.processes import ONLY_NEURAL, refusal, started, wait_for_all


def with_the_manuals_rows(commands):
    for code in blocks("docs/contributing/architecture.md", "python"):
        if "from finetune." in code:
            exec(code, {})
    return [main(list(map(str, words))) for words in commands]


def plain_scores(model, context):
    scale = json.loads((model / "polyenc.json").read_text())["design"]["output_scale"]
    stretch, tokenizer = (
        load_file(model / "head.safetensors")["stretch"],
        AutoTokenizer.from_pretrained(model / "context"),
    )
    assert stretch.std() > 0 and stretch.mean() == pytest.approx(0.5, abs=0.01)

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
        "--arch", "distance", "--set", "stretch=0.5", "--steps", 3, "--zero-stage", 3, *ONLY_NEURAL,
    ]  # fmt: skip
    with started(with_the_manuals_rows, [finetune], ranks=2) as children:
        ended = wait_for_all(children)
    assert [rank.value for rank in ended] == [[0], [0]], ended[0].err
    assert json.loads((run / "model/polyenc.json").read_text())["settings"]["global_batch_size"] == 32

    commands = [
        ["evaluate", run, "--json"],
        ["index", run, replies, "--out", index, "--approximate"],
        ["index", run, replies, "--out", index],
        ["rank", run, "--index", index, "--top", 4],
        [*finetune, "--arch", "bi", "--out", tmp_path / "bi"],
    ]
    with started(with_the_manuals_rows, commands, stdin="we like cats\n") as (child,):
        ended = child.wait()
    assert ended.value == [0, 2, 0, 0, 2] and "Make an exact index" in ended.err, ended.err
    assert "no use for stretch. Leave it out, or choose --arch distance" in ended.err
    evaluation, answer = map(json.loads, ended.out.splitlines())
    best = json.loads((run / "model/polyenc.json").read_text())["validation"]
    assert evaluation["mrr"] == pytest.approx(best["mrr"], abs=0.01)
    expected = plain_scores(run / "model", "we like cats").topk(4)
    assert [result["text"] for result in answer["results"]] == [REPLIES[row] for row in expected.indices]
    assert [result["score"] for result in answer["results"]] == pytest.approx(expected.values.tolist(), abs=1e-3)

    # Without the row, it is never taken for another head.
    assert "no head 'distance'" in refusal("rank", run, "--index", index)
    assert "no head 'distance'" in refusal("export", run, "--out", tmp_path / "export")
    assert "no key 'stretch'" in refusal(*finetune)


def test_rows_alone_add_an_objective_and_a_source(small_encoder, trained, tmp_path):
    """The first step's loss is the divergence of the start, with the pooling of its text file, from the teacher."""
    start, run, rows = shutil.copytree(small_encoder, tmp_path / "start"), tmp_path / "run", topic_pairs(6, 1, 3)
    (start / "pooling.txt").write_text("max\n")
    task = write_lines(tmp_path / "task.jsonl", rows)
    keys = ["objective=distillation", f"teacher={trained('poly')}", "normalize=true", "output_scale=3", "dropout=0"]
    commands = [
        [
            "finetune", "--train", task, "--valid", task, "--init", start, "--arch", "bi", "--out", run, "--steps", 4,
            "--log-steps", 1, "--loader-workers", 0, *(word for key in keys for word in ("--set", key)),
        ],
        ["evaluate", start, "--data", task, "--rankings", tmp_path / "rankings.jsonl"],
    ]  # fmt: skip
    with started(with_the_manuals_rows, commands) as (child,):
        ended = child.wait()
    assert ended.value == [0, 0], ended.err

    teacher, divergences = Ranker.load(trained("poly")), []
    for line in read_log(tmp_path / "rankings.jsonl"):
        texts, cosines = zip(*((result["text"], result["score"]) for result in line["results"]), strict=True)
        wanted = torch.tensor(teacher.score(line["context"], texts)).log_softmax(0)
        divergences.append(wanted.exp() @ (wanted - (9 * torch.tensor(cosines)).log_softmax(0)))
    first, *_, last = (line["loss"] for line in read_log(run / "metrics.jsonl"))
    assert first == pytest.approx(float(sum(divergences)) / 6, rel=1e-3) and last < first
    assert json.loads((run / "model/polyenc.json").read_text())["design"]["reduction"] == "max"
