"""Fine-tuning as the engine sees it: a step's share, its gradient, and validation."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from finetune.config import FinetuneConfig
from finetune.evaluation.metrics import METRICS
from finetune.evaluation.questions import Questions
from finetune.evaluation.report import collect, figures
from finetune.evaluation.scoring import model_scores
from finetune.ranking.model import RankingModel, pack
from finetune.training.batches import Batches, CrossShare, DualShare
from finetune.training.blueprint import assemble, read_blueprint, shape_of, starting_tower
from finetune.training.data import open_cached
from finetune.training.gradients import cross_gradient, cross_passes, dual_gradient, dual_passes, filler
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.job import StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.model.encoder import training_flops, tune_for_training


class FinetuneTask(Task):
    measures = ("accuracy",)
    best_by = "recall@1"

    def __init__(self, config: FinetuneConfig, run: RunFolder, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        design, self._tower = read_blueprint(run.blueprint)
        self.shape = shape_of(design, self._tower, config)
        tower = starting_tower(str(config.init), self._tower)
        model = assemble(design, tower, config.top_layers, config.freeze_embeddings, config.code_range)
        for tower in model.towers.values():
            tune_for_training(tower, config.activation_checkpointing)
        self.module = model
        train, tokens = open_cached(run.cache, "train")
        self._batches = Batches(train, tokens, design.layout, config)
        valid, self._valid_tokens = open_cached(run.cache, "valid")
        self._questions = Questions(valid, config.candidate_count, config.valid_examples)
        self.valid_steps = max(1, round(config.valid_epochs * len(train) / config.global_batch_size))
        self.patience = config.patience
        self.most_counts = -(-config.global_batch_size // ranks.size)

    def load(self, step: int) -> DualShare | CrossShare:
        return self._batches.share(step, self._ranks.rank, self._ranks.size)

    def count(self, share: DualShare | CrossShare, micro_batch_tokens: int) -> list[int]:
        if isinstance(share, CrossShare):
            return cross_passes(share, micro_batch_tokens)
        return dual_passes(share, micro_batch_tokens)

    def accumulate(self, engine: Engine, share: DualShare | CrossShare, counts: NDArray[np.float64]) -> StepWork:
        size, passes = self._config.global_batch_size, [int(most) for most in counts.max(0) if most]
        if isinstance(share, CrossShare):
            loss, hits = cross_gradient(engine, share, size, passes)
            examples, lengths = len(share.bounds) - 1, share.pairs.lengths
        else:
            loss, hits = dual_gradient(engine, share, size, passes)
            examples, lengths = len(share.contexts), np.concatenate([share.contexts.lengths, share.candidates.lengths])
        return StepWork(
            loss / size, {"accuracy": (hits, examples)}, int(lengths.sum()), training_flops(self._tower, lengths)
        )

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        assert isinstance(module, RankingModel)
        ranks, questions = self._ranks, self._questions
        tokens = micro_batch_tokens if ranks.device.type == "cuda" else None
        scored = model_scores(module, self._valid_tokens, questions, ranks.rank, ranks.size, ranks.gather, tokens)
        outcomes = collect(scored, questions, ranks.gather)
        loss = float(np.mean([outcome.loss for outcome in outcomes if outcome.loss is not None]))
        summary = figures(outcomes, questions)
        return Validation({"loss": loss, **{name: summary[name] for name in METRICS if name in summary}})

    def worst_case_loss(self, module: nn.Module, tokens: int) -> Tensor:
        longest = self.shape.longest_text
        loss: Tensor = module(pack(filler([longest] * max(1, tokens // longest)), self._ranks.device), None)[0].sum()
        return loss
