"""The end of a run: was the training worth it, and how far can its answers be trusted?"""

from dataclasses import asdict, replace
from functools import partial

import torch

from finetune.config import FinetuneConfig
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.splitting import open_cached
from finetune.evaluation.answers import Scores, answer_scores, as_answers, nearest_question_scores, saved_scores
from finetune.evaluation.baselines import baseline_figures
from finetune.evaluation.calibration import FEWEST_ROWS, against_a_pool, calibrate, trials
from finetune.evaluation.report import BASELINE_NAMES, model_figures, show_comparison
from finetune.evaluation.scoring import model_scores
from finetune.faq import SEEN_ALL_ROWS, has_seen_held_out
from finetune.formats import RANKER
from finetune.model.answer_config import COSINE_SCALE, PLAIN_ENCODER
from finetune.model.cosine_encoder import cosine_encoder
from finetune.model.head_config import InferencePrecision
from finetune.model.prompts import GivenPrompts
from finetune.model.towers import DualEncoder
from finetune.ragged import Ragged
from finetune.search.confidence import Trial
from finetune.sources.fine_tuned import StoredModel, load_model
from finetune.training.starting_model import read_configs, starting_tower
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, write_json
from pretrain.devices import choose_device
from pretrain.engine.saving.run_folder import RunFolder


def _trials(stored: StoredModel, scored: list[Scores], tokens: Ragged, valid: EvaluationSet) -> list[Trial]:
    found = list(trials(scored, valid))
    if isinstance(stored.model, DualEncoder) and not len(valid.examples.pool):
        served = against_a_pool(valid)
        found += trials(answer_scores(stored.model, stored.answers, tokens, served), served)
    return found


def _starting_figures(
    config: FinetuneConfig, run: RunFolder, precision: InferencePrecision, valid: EvaluationSet, tokens: Ragged
) -> list[Json]:
    """The starting model at its best. Under a random head it would be too easy to beat."""
    device, init = choose_device(None), str(config.init)
    try:
        prompts = GivenPrompts(config.context_prompt, config.candidate_prompt)
        start = load_model(init, device, precision, config.cpu_kernels, prompts)
        model, answers, tokens = start.model, start.answers, start.tokenize(valid.examples.all_texts())
    except UserError:  # It cannot rank as it is, so its encoder stands in.
        head_config, tower = read_configs(run.model_config)
        model, answers = cosine_encoder(starting_tower(init, tower), head_config.text_format), PLAIN_ENCODER
        model.for_inference(device, precision, config.cpu_kernels)
    scorer = partial(model_scores, model, tokens)
    name = "untrained (cosine)" if answers.logit_scale == COSINE_SCALE else "untrained (--init as it is)"
    if not (answers.matches_questions and len(valid.examples.stored_questions)):
        return [model_figures(name, as_answers(scorer(valid)), valid)]
    return [
        model_figures(name, answer_scores(model, answers, tokens, valid), valid),
        model_figures("untrained, nearest stored question", nearest_question_scores(scorer, valid), valid),
    ]


def _warn_if_beaten(trained: Json, starts: list[Json], baselines: Json) -> None:
    def beaten_by(rivals: dict[str, Json]) -> str:
        name = max(rivals, key=lambda name: rivals[name]["recall@1"])
        own, other = trained["recall@1"], rivals[name]["recall@1"]
        figures = f"its R@1 is {own:.1%}, and that of '{name}' {other:.1%}, on {trained['examples']:,} examples"
        return figures if own < other or (own == other and name == BASELINE_NAMES["most_frequent"]) else ""

    if worse := beaten_by({start["model"]: start for start in starts}):
        cure = "Try more examples or a lower --lr, or rank with the model of --init as it is."
        warn(f"The trained model ranks worse than the untrained one: {worse}. {cure}")
    if worse := beaten_by({BASELINE_NAMES[name]: own for name, own in baselines.items()}):
        warn(f"The trained model is no better than a baseline: {worse}. Try more examples, or another --init.")


def report_and_calibrate(config: FinetuneConfig, run: RunFolder) -> None:
    description = RANKER.read(run.model)
    is_from_before = has_seen_held_out(description)
    if is_from_before and not run.held_out_scores.exists():
        warn("This branch trained on all rows from its start, so it has no held-out figures and no calibration.")
        return
    examples, tokens = open_cached(run.cache, "valid")
    most = 2 * config.head.defaults["valid_examples"]  # This bound only saves time.
    limit = config.valid_examples if is_from_before else min(config.valid_examples or most, most)
    valid = EvaluationSet(examples, config.candidate_count, limit)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("highest")  # Training allowed TF32, which `evaluate` does not use.
    precision: InferencePrecision = "fp32" if config.precision == "fp32" else "auto"
    stored = load_model(run.model, choose_device(None), precision, config.cpu_kernels)
    if is_from_before:
        log(SEEN_ALL_ROWS)
        scored = list(saved_scores(run.held_out_scores, valid))
    else:
        scored = list(answer_scores(stored.model, stored.answers, tokens, valid))
    trained = model_figures(str(run.path), scored, valid)
    calibration = calibrate(_trials(stored, scored, tokens, valid), len(scored))
    starts, baselines = _starting_figures(config, run, precision, valid, tokens), baseline_figures(valid)

    rivals = {own["model"]: own for own in starts} | {BASELINE_NAMES[name]: own for name, own in baselines.items()}
    findings = {
        "answers": asdict(replace(stored.answers, calibration=calibration)),
        "held_out": {key: trained[key] for key in ("examples", "candidates", "recall@1")},
        "baselines": {name: own["recall@1"] for name, own in rivals.items()},
    }
    write_json(run.report, {"checkpoint": description["checkpoint"], **findings})
    RANKER.write(run.model, {**description, **findings})
    show_comparison([trained, *starts], baselines)
    _warn_if_beaten(trained, starts, baselines)
    if not calibration.rows:
        warn(f"Fewer than {FEWEST_ROWS} examples are held out, so confidences are not calibrated. Add examples.")
