"""The end of a run: was the training worth it?"""

import dataclasses

import torch
from torch import Tensor, nn

from finetune.config import FinetuneConfig
from finetune.data import open_cached
from finetune.evaluation.report import baseline_figures, collect, model_figures, show_comparison
from finetune.evaluation.scoring import model_scores
from finetune.ranking.head_config import InferencePrecision
from finetune.ranking.model import RankingModel
from finetune.ranking.stored import choose_device, load_model
from finetune.tasks.evaluation_set import EvaluationSet
from finetune.training.starting_model import read_model_config, starting_tower
from polyenc_core.console import warn
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.packing import Packed

# The other ranks wait meanwhile, so the work is bounded.
_MOST_EXAMPLES = {"bi": 10_000, "poly": 10_000, "cross": 1000}


class _Untrained(RankingModel):
    """The starting encoder at its best, as a cosine bi-encoder. Under a random head it would be too easy to beat."""

    def context_side(self, packed: Packed) -> tuple[Tensor, None]:
        return self.candidate_side(packed)[:, None], None

    def candidate_side(self, packed: Packed) -> Tensor:
        return nn.functional.normalize(super().candidate_side(packed), dim=-1)


def compare_with_baselines(config: FinetuneConfig, run: RunFolder) -> None:
    valid, tokens = open_cached(run.cache, "valid")
    evaluation_set = EvaluationSet(
        valid, config.candidate_count, min(config.valid_examples or len(valid), _MOST_EXAMPLES[config.arch])
    )
    head_config, tower = read_model_config(run.blueprint)
    plain = dataclasses.replace(head_config, arch="bi", shared_tower=True, reduction="mean")
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("highest")  # Training allowed TF32, which `evaluate` does not use.
    device = choose_device(None)
    precision: InferencePrecision = "fp32" if config.precision == "fp32" else "auto"
    untrained = _Untrained(plain, [starting_tower(str(config.init), tower)]).for_inference(
        device, precision, config.cpu_kernels
    )
    models = {
        str(run.path): load_model(run.model, device, precision, config.cpu_kernels).model,
        "untrained (cosine)": untrained,
    }
    rows = [
        model_figures(name, collect(model_scores(model, tokens, evaluation_set), evaluation_set), evaluation_set)
        for name, model in models.items()
    ]
    baselines = baseline_figures(evaluation_set)
    show_comparison(rows, baselines)
    if rows[0]["recall@1"] < rows[1]["recall@1"]:
        warn("The trained model ranks worse than the untrained one. Try more examples, more --epochs, or --arch bi.")
