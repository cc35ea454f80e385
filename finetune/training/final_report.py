"""The end of a run: fit the score, let the start compete with the trained model, and report on the better one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from finetune.config import FinetuneConfig
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.splitting import MOST_HELD_OUT, cached_training, cached_validation
from finetune.evaluation.baselines import baseline_metrics
from finetune.evaluation.metrics import METRICS, Outcome
from finetune.evaluation.report import BASELINE_NAMES, collect, mean_metrics, show_comparison
from finetune.evaluation.scoring import (
    SEEN_ALL_ROWS,
    ModelScorer,
    Scores,
    nearest_question_scores,
    saved_scores,
)
from finetune.formats import HELD_OUT_SCORES, RANKER, has_seen_held_out
from finetune.model.head_config import PLAIN_ENCODER, AnswerConfig, InferencePrecision, Lexicon
from finetune.model.prompts import GivenPrompts
from finetune.model.towers import Model, cosine_encoder
from finetune.objectives import OBJECTIVES
from finetune.sources import load_model, open_source
from finetune.sources.source import StoredModel
from finetune.starting_point import may_know_held_out
from finetune.training.calibration import FEWEST_ROWS, calibrate
from finetune.training.model_folder import write_ranker
from finetune.training.score_weights import counted_lexicon, fit_weights, fitted_turns
from finetune.training.starting_model import read_configs, starting_model
from polyenc_core.console import log, say, warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, write_json
from pretrain.devices import choose_device
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model_card import provenance
from shards.tokenizer import TextTokenizer

# With fewer rows, an interval is 20 points wide, and its centre would mislead.
_ROWS_FOR_A_FIGURE = 100


@dataclass(frozen=True)
class _Contender:
    """A model with its fitted score, and its results on the held-out rows."""

    scorer: ModelScorer
    scored: list[Scores]
    outcomes: list[Outcome]
    metrics: Json


def is_clearly_better(these: list[Outcome], those: list[Outcome]) -> bool:
    """By over a standard error of the paired reciprocal ranks. That counts two more rows, so a few cannot decide."""
    column = METRICS.index("mrr")
    pairs = ((one.metrics, other.metrics) for one, other in zip(these, those, strict=True))
    gains = np.array([one[column] - other[column] for one, other in pairs if one and other])
    return bool(gains.sum() > math.sqrt(len(gains) * gains.var() + 2))


class _Judge:
    def __init__(self, config: FinetuneConfig, run: RunFolder, limit: int | None) -> None:
        self.config, self.run, self.source = config, run, open_source(str(config.init))
        self.valid = EvaluationSet(cached_validation(run.cache), config.candidate_count, limit)
        self.is_unseen = not may_know_held_out(self.source, config)
        answered = np.count_nonzero(self.valid.examples.responses.lengths[self.valid.rows])
        self.can_fit = self.is_unseen and answered >= FEWEST_ROWS
        self.precision: InferencePrecision = "fp32" if config.precision == "fp32" else "auto"
        self._lexicon: Lexicon | None = None

    def loaded(self, name: object, prompts: GivenPrompts = GivenPrompts()) -> StoredModel:  # noqa: B008
        return load_model(str(name), None, self.precision, self.config.cpu_kernels, prompts)

    def ready(self, model: Model, answers: AnswerConfig) -> StoredModel:
        model.for_inference(choose_device(None), self.precision, self.config.cpu_kernels)
        return StoredModel(model, TextTokenizer.read(self.run.model_config), "", answers)

    def unfitted(self) -> AnswerConfig:
        """What was fitted for a start with the same head stays, unless the rows can fit it again."""
        config, design, earlier = self.config, self.source.design, self.source.answers
        answers = AnswerConfig(OBJECTIVES[config.objective].matches_questions, passages=config.passages)
        if not design or (design.arch, design.text_format.turns) != (config.arch, config.turns):
            return answers
        lexicon = earlier.lexicon if config.lexical else None
        return replace(answers, calibration=earlier.calibration, turn_weights=earlier.turn_weights, lexicon=lexicon)

    def start(self) -> Model:
        """The model as the run began with it."""
        torch.manual_seed(self.config.seed)
        return starting_model(self.source, *read_configs(self.run.model_config), self.config)

    def _counted(self, scorer: ModelScorer) -> Lexicon | None:
        if self.config.lexical and self._lexicon is None:
            train = cached_training(self.run.cache)[0]
            self._lexicon = counted_lexicon(train, scorer, self.valid, self.source.answers.lexicon)
        return self._lexicon

    def contender(self, name: str, stored: StoredModel, saved: Iterable[Scores] | None = None) -> _Contender:
        scorer, valid = ModelScorer(stored), self.valid
        has_turns = self.can_fit and fitted_turns(scorer, valid)  # Then its scores follow from the fit.
        neural = [] if has_turns else list(scorer.neural(valid) if saved is None else saved)
        if self.can_fit:
            scorer.stored = replace(stored, answers=fit_weights(scorer, neural, valid, self._counted(scorer)))
        alone = collect(neural := neural or list(scorer.neural(valid)), valid)
        outcomes = collect(scored := list(scorer.with_lexical(neural, valid)), valid)
        parts = {"neural": mean_metrics(alone, valid)} if scorer.stored.answers.lexicon else {}
        return _Contender(scorer, scored, outcomes, {"model": name, **mean_metrics(outcomes, valid), **parts})

    def init_as_it_is(self) -> list[Json]:
        """With its own head and limits. Under a random head it would be too easy to beat."""
        config, valid = self.config, self.valid
        try:
            stored = self.loaded(config.init, GivenPrompts(config.context_prompt, config.candidate_prompt))
        except UserError:  # It cannot rank as it is, so its encoder stands in.
            head_config, tower_config = read_configs(self.run.model_config)
            (tower, *_), _ = self.source.load_towers(tower_config)
            stored = self.ready(cosine_encoder(tower, replace(head_config.text_format, turns=None)), PLAIN_ENCODER)
        scorer, is_cosine = ModelScorer(stored), stored.answers.logit_scale == PLAIN_ENCODER.logit_scale
        scored = {"untrained (cosine)" if is_cosine else "untrained (--init as it is)": scorer(valid)}
        if len(scorer.questions(valid)):
            scored["untrained, nearest stored question"] = nearest_question_scores(scorer.of_texts, valid)
        return [{"model": name, **mean_metrics(collect(scores, valid), valid)} for name, scores in scored.items()]


def _warn_if_beaten(delivered: Json, untrained: dict[str, float], baselines: dict[str, float]) -> None:
    def beaten_by(rivals: dict[str, float]) -> str:
        name = max(rivals, key=lambda name: rivals[name], default="")
        recall, other = delivered["recall@1"], rivals.get(name, -1)
        words = f"its R@1 is {recall:.1%}, and that of '{name}' {other:.1%}, on {delivered['examples']:,} examples"
        return words if recall < other or (recall == other and name == BASELINE_NAMES["most_frequent"]) else ""

    if worse := beaten_by(untrained):
        cure = "Try more examples or a lower --lr, or rank with the model of --init as it is."
        warn(f"The model ranks worse than the untrained one: {worse}. {cure}")
    if worse := beaten_by(baselines):
        warn(f"The model is no better than a baseline: {worse}. Try more examples, or another --init.")


def _say_what_is_measured(config: FinetuneConfig, best: _Contender, valid: EvaluationSet) -> None:
    if not best.scorer.stored.answers.matches_questions or config.has_validation_set:
        return
    if len(best.scorer.questions(valid)):
        limit = "These questions have the same authors as the stored ones, and users' questions usually score lower."
    elif config.candidates:
        return
    else:
        limit = "These questions meet only the answers' texts, so the table leaves out what stored questions add."
    say(f"{limit} To measure and calibrate on real ones, add --valid FILE.")


def deliver(config: FinetuneConfig, run: RunFolder, is_trained: bool) -> None:
    """If it `is_trained`, the run's model is that of its chosen checkpoint so far."""
    is_from_before = is_trained and has_seen_held_out(RANKER.read(run.model))
    if is_from_before and not (run.path / HELD_OUT_SCORES).exists():
        warn("This branch trained on all rows from its start, so it has no held-out metrics and no calibration.")
        return
    most = 2 * config.row_defaults.get("valid_examples", MOST_HELD_OUT)  # This bound only saves time.
    judge = _Judge(config, run, config.valid_examples if is_from_before else min(config.valid_examples or most, most))
    valid, untrained = judge.valid, judge.unfitted()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("highest")  # Training allowed TF32, which `evaluate` does not use.
    log(f"Fitting on {len(valid.rows):,} held-out examples, with {len(valid.all_candidates):,} candidates in all.")

    trained = start = None
    if is_trained:
        if is_from_before:
            log(SEEN_ALL_ROWS)
        saved = saved_scores(run.path / HELD_OUT_SCORES, valid) if is_from_before else None
        trained = judge.contender("trained", replace(judge.loaded(run.model), answers=untrained), saved)
    if not trained or (config.start_competes and judge.can_fit):
        start = judge.contender("the start, fitted", judge.ready(judge.start(), untrained))
    best = start if not trained or (start and is_clearly_better(start.outcomes, trained.outcomes)) else trained
    assert best
    stored = best.scorer.stored
    calibration = untrained.calibration
    if judge.is_unseen and len(best.scored) >= FEWEST_ROWS:
        calibration = calibrate(best.scored, valid, None if stored.model.config.head.reads_pairs else best.scorer)
    rivals = [other.metrics for other in (trained, start) if other and other is not best]
    as_it_is, baselines = judge.init_as_it_is() if trained and judge.can_fit else [], baseline_metrics(valid)

    recalls = {other["model"]: other["recall@1"] for other in as_it_is}
    simple = {BASELINE_NAMES[name]: baseline["recall@1"] for name, baseline in baselines.items()}
    findings = {
        "answers": replace(stored.answers, calibration=calibration).to_json(),
        "held_out": {key: best.metrics[key] for key in ("examples", "candidates", "recall@1")},
        "baselines": {other["model"]: other["recall@1"] for other in rivals} | recalls | simple,
    }
    description = RANKER.read(run.model) if best is trained else provenance(run, None)
    write_json(run.report, {"checkpoint": description["checkpoint"], **findings})
    if best is trained:
        RANKER.write(run.model, description | findings)
    else:
        write_ranker(run, judge.start(), description | findings, run.model)
        reason = "The start ranks the held-out rows better than the trained model, so it" if trained else "The start"
        log(f"{reason} is in {run.model}, with its fitted score.")
    if not judge.can_fit:
        cause = f"Fewer than {FEWEST_ROWS} answered examples are held out"
        cause = cause if judge.is_unseen else f"{config.init} may have trained on the held-out rows"
        state = "are those of --init" if calibration is untrained.calibration else "rest on few rows"
        warn(
            f"{cause}, so they cannot measure the model or fit its score, and its confidences "
            f"{state if calibration.rows else 'are not calibrated'}. Give {FEWEST_ROWS} or more new ones as --valid."
        )
        return
    few = best.metrics["examples"] < _ROWS_FOR_A_FIGURE
    show_comparison([best.metrics | {"model": str(run.path)}, *rivals, *as_it_is], baselines, only_intervals=few)
    _say_what_is_measured(config, best, valid)
    _warn_if_beaten(best.metrics, recalls, simple)
