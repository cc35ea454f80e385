"""The end of a run: was the training worth it?"""

import torch

from finetune.config import FinetuneConfig
from finetune.data import open_cached
from finetune.evaluation.report import baseline_figures, model_figures, show_comparison
from finetune.evaluation.scoring import model_scores
from finetune.ranking.cosine_encoder import cosine_encoder
from finetune.ranking.head_config import InferencePrecision
from finetune.ranking.stored import choose_device, load_model
from finetune.tasks.evaluation_set import EvaluationSet
from finetune.training.starting_model import read_configs, starting_tower
from polyenc_core.console import warn
from pretrain.engine.saving.run_folder import RunFolder


def compare_with_baselines(config: FinetuneConfig, run: RunFolder) -> None:
    examples, tokens = open_cached(run.cache, "valid")
    head_config, tower = read_configs(run.model_config)
    most = 2 * head_config.head.defaults["valid_examples"]  # This bound only saves time.
    valid = EvaluationSet(examples, config.candidate_count, min(config.valid_examples or most, most))
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("highest")  # Training allowed TF32, which `evaluate` does not use.
    device = choose_device(None)
    precision: InferencePrecision = "fp32" if config.precision == "fp32" else "auto"
    # The starting encoder at its best. Under a random head it would be too easy to beat.
    untrained = cosine_encoder(starting_tower(str(config.init), tower), head_config.text_format)
    models = {
        str(run.path): load_model(run.model, device, precision, config.cpu_kernels).model,
        "untrained (cosine)": untrained.for_inference(device, precision, config.cpu_kernels),
    }
    rows = [model_figures(name, model_scores(model, tokens, valid), valid) for name, model in models.items()]
    show_comparison(rows, baseline_figures(valid))
    if rows[0]["recall@1"] < rows[1]["recall@1"]:
        warn("The trained model ranks worse than the untrained one. Try more examples, more --epochs, or --arch bi.")
