"""The end of a run: was the training worth it, and how far can its answers be trusted?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from finetune.config import FinetuneConfig
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.splitting import MOST_HELD_OUT, open_cached
from finetune.evaluation.baselines import baseline_metrics
from finetune.evaluation.report import BASELINE_NAMES, model_metrics, show_comparison
from finetune.evaluation.scoring import (
    SEEN_ALL_ROWS,
    Scores,
    answer_scores,
    has_seen_held_out,
    model_scores,
    nearest_question_scores,
    saved_scores,
)
from finetune.formats import HELD_OUT_SCORES, RANKER
from finetune.model.head_config import PLAIN_ENCODER, InferencePrecision
from finetune.model.prompts import GivenPrompts
from finetune.model.texts import Tokens
from finetune.model.towers import cosine_encoder
from finetune.sources import load_model, open_source
from finetune.training.calibration import FEWEST_ROWS, calibrate
from finetune.training.starting_model import read_configs
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, write_json
from pretrain.devices import choose_device
from pretrain.engine.saving.run_folder import RunFolder


def _starting_metrics(
    config: FinetuneConfig, run: RunFolder, precision: InferencePrecision, valid: EvaluationSet, tokens: Tokens
) -> list[Json]:
    """The starting model at its best. Under a random head it would be too easy to beat."""
    device, init = choose_device(None), str(config.init)
    try:
        prompts = GivenPrompts(config.context_prompt, config.candidate_prompt)
        start = load_model(init, device, precision, config.cpu_kernels, prompts)
        model, answers, tokens = start.model, start.answers, start.tokenize(valid.examples.all_texts())
    except UserError:  # It cannot rank as it is, so its encoder stands in.
        head_config, tower_config = read_configs(run.model_config)
        (tower, *_), _ = open_source(init).load_towers(tower_config)
        model, answers = cosine_encoder(tower, head_config.text_format), PLAIN_ENCODER
        model.for_inference(device, precision, config.cpu_kernels)
    scorer = partial(model_scores, model, tokens)
    name = "untrained (cosine)" if answers.logit_scale == PLAIN_ENCODER.logit_scale else "untrained (--init as it is)"
    if not (answers.matches_questions and len(valid.examples.stored_questions)):
        return [model_metrics(name, scorer(valid), valid)]
    return [
        model_metrics(name, answer_scores(model, answers, tokens, valid), valid),
        model_metrics("untrained, nearest stored question", nearest_question_scores(scorer, valid), valid),
    ]


def _warn_if_beaten(trained: Json, untrained: dict[str, float], baselines: dict[str, float]) -> None:
    def beaten_by(rivals: dict[str, float]) -> str:
        name = max(rivals, key=lambda name: rivals[name])
        recall, other = trained["recall@1"], rivals[name]
        words = f"its R@1 is {recall:.1%}, and that of '{name}' {other:.1%}, on {trained['examples']:,} examples"
        return words if recall < other or (recall == other and name == BASELINE_NAMES["most_frequent"]) else ""

    if worse := beaten_by(untrained):
        cure = "Try more examples or a lower --lr, or rank with the model of --init as it is."
        warn(f"The trained model ranks worse than the untrained one: {worse}. {cure}")
    if worse := beaten_by(baselines):
        warn(f"The trained model is no better than a baseline: {worse}. Try more examples, or another --init.")


def report_and_calibrate(config: FinetuneConfig, run: RunFolder) -> None:
    description = RANKER.read(run.model)
    is_from_before = has_seen_held_out(description)
    if is_from_before and not (run.path / HELD_OUT_SCORES).exists():
        warn("This branch trained on all rows from its start, so it has no held-out metrics and no calibration.")
        return
    examples, tokens = open_cached(run.cache, "valid")
    most = 2 * config.row_defaults.get("valid_examples", MOST_HELD_OUT)  # This bound only saves time.
    limit = config.valid_examples if is_from_before else min(config.valid_examples or most, most)
    valid = EvaluationSet(examples, config.candidate_count, limit)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("highest")  # Training allowed TF32, which `evaluate` does not use.
    precision: InferencePrecision = "fp32" if config.precision == "fp32" else "auto"
    stored = load_model(run.model, choose_device(None), precision, config.cpu_kernels)
    if is_from_before:
        log(SEEN_ALL_ROWS)
        scored = list(saved_scores(run.path / HELD_OUT_SCORES, valid))
    else:
        scored = list(answer_scores(stored.model, stored.answers, tokens, valid))
    trained = model_metrics(str(run.path), scored, valid)

    def scorer(task: EvaluationSet) -> Iterator[Scores]:
        return answer_scores(stored.model, stored.answers, stored.tokenize(task.examples.all_texts()), task)

    calibration = calibrate(scored, valid, None if stored.model.config.head.reads_pairs else scorer)
    starts, baselines = _starting_metrics(config, run, precision, valid, tokens), baseline_metrics(valid)

    untrained = {start["model"]: start["recall@1"] for start in starts}
    simple = {BASELINE_NAMES[name]: baseline["recall@1"] for name, baseline in baselines.items()}
    findings = {
        "answers": replace(stored.answers, calibration=calibration).to_json(),
        "held_out": {key: trained[key] for key in ("examples", "candidates", "recall@1")},
        "baselines": untrained | simple,
    }
    write_json(run.report, {"checkpoint": description["checkpoint"], **findings})
    RANKER.write(run.model, {**description, **findings})
    show_comparison([trained, *starts], baselines)
    _warn_if_beaten(trained, untrained, simple)
    if not calibration.rows:
        warn(f"Fewer than {FEWEST_ROWS} examples are held out, so confidences are not calibrated. Add examples.")
