"""ModernBERT on GPUs, on texts longer than its window, against Hugging Face's own model on the CPU."""

import pytest

from tests.finetune.test_ranker import plain_scores
from tests.gpu.launches import attention_for, on_gpus, real_only, run_commands
from tests.gpu.test_ranking import check_scores
from tests.pretrain.runs import logged
from tests.pretrain.test_compiling import fast_paths
from tests.pretrain.test_families import assert_first_mlm_step, save_toy
from tests.pretrain.test_rows import GRADIENT_KEYS
from tests.processes import on_ranks

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory, small_shards):
    return save_toy("modernbert", tmp_path_factory.mktemp("modernbert"), small_shards)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        pytest.param(1, {"zero_stage": 1}, id="zero1"),
        pytest.param(2, {"zero_stage": 3, "activation_checkpointing": True}, id="zero3", marks=slow),
        pytest.param(1, {"zero_stage": 1, "compile": True}, id="compiled", marks=[slow, real_only]),
    ],
)
def test_pretraining_gives_the_stock_models_gradient(ranks, keys, toy, tmp_path, command, small_shards):
    keys = {"objectives": "mlm", "precision": "bf16", "nproc": ranks, "compile": False, **GRADIENT_KEYS, **keys}
    ran = on_gpus(ranks, run_commands, {"run": [*command(tmp_path, 1, **keys), "--init", toy]})["run"]
    assert ran.attention == attention_for("bf16"), ran.err
    assert (fast_paths(tmp_path)["compiled layers"] is None) == keys["compile"]
    assert_first_mlm_step(tmp_path, toy, small_shards, tolerance=0.05)


@slow
def test_finetuning_and_ranking_are_as_on_a_cpu(toy, tmp_path, task_files):
    def command(out):
        return [
            "finetune", "--train", task_files[0], "--valid", task_files[1], "--init", toy, "--out", tmp_path / out,
            "--steps", 2, "--global-batch-size", 6, "--nproc", 1, "--dropout", 0,
            "--max-context-tokens", 24, "--max-candidate-tokens", 12,
            *(f"--set={key}" for key in ("log_steps=1", "valid_examples=8", "compile=false")),
        ]  # fmt: skip

    ran = on_gpus(1, run_commands, {"run": command("gpu")})["run"]
    assert ran.attention == attention_for("bf16") | attention_for("fp16")  # The closing table ranks in fp16.
    on_ranks(1, run_commands, {"run": command("cpu")})
    for key in ("loss", "grad_norm"):
        assert logged(tmp_path / "gpu", key) == pytest.approx(logged(tmp_path / "cpu", key), rel=0.05), key
    on_gpus(1, check_scores, {tmp_path / "gpu": plain_scores(tmp_path / "gpu")})
