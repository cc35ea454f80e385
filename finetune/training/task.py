"""Fine-tuning as the engine sees it: a rank's batch, its gradient, and validation."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from finetune.config import FinetuneConfig
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.splitting import open_cached
from finetune.evaluation.answers import Scores, answer_scores, save_scores
from finetune.evaluation.metrics import METRICS
from finetune.evaluation.report import collect, figures
from finetune.model.answer_config import AnswerConfig
from finetune.model.towers import CrossEncoder, DualEncoder, pack
from finetune.objectives.faq import FaqBatches
from finetune.objectives.in_batch import Batch, accumulate_gradient, filler, passes_needed
from finetune.objectives.objective import Batches, CrossBatch
from finetune.training.starting_model import assemble, load_trained_parts, read_configs, shape_of, starting_tower
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.job import Measure, StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.model.encoder import training_flops, tune_for_training


class FinetuneTask(Task):
    measures = ("accuracy",)

    def __init__(
        self, config: FinetuneConfig, run: RunFolder, ranks: Ranks, example_offset: int, held_out: int
    ) -> None:
        self._config, self._ranks, self._run, self._step = config, ranks, run, 0
        head_config, self._tower = read_configs(run.model_config)
        self.shape = shape_of(head_config, self._tower, config)
        tower = starting_tower(str(config.init), self._tower)
        model = assemble(head_config, tower, config.top_layers, config.freeze_embeddings, config.code_range)
        load_trained_parts(model, str(config.init))
        for tower in model.towers.values():
            tune_for_training(tower, config.activation_checkpointing, config.cpu_kernels)
        self.module = model
        train, tokens = open_cached(run.cache, "train")
        inputs = train, tokens, head_config.text_format, config
        self._batches = (
            FaqBatches(*inputs, held_out, example_offset) if config.faq else Batches(*inputs, example_offset)
        )
        # A model that goes on to train on the held-out rows is kept as it ends.
        self.last_valid_step = config.all_rows_from if held_out else None
        self.best_by = None if self.last_valid_step else "recall@1"
        valid, self._valid_tokens = open_cached(run.cache, "valid")
        self._valid = EvaluationSet(valid, config.candidate_count, config.valid_examples, ranks)
        self.valid_steps = max(1, round(config.valid_epochs * len(train) / config.global_batch_size))
        self.patience = config.patience
        self.most_counts = -(-config.global_batch_size // ranks.size)

    def load(self, step: int) -> Batch:
        return self._batches.rank_batch(step, self._ranks.rank, self._ranks.size)

    def count(self, batch: Batch, micro_batch_tokens: int) -> list[int]:
        return passes_needed(batch, micro_batch_tokens, self.shape.is_padded)

    def accumulate(self, engine: Engine, batch: Batch, counts: NDArray[np.float64]) -> StepWork:
        size, passes = self._config.global_batch_size, [int(most) for most in counts.max(0) if most]
        self._step = engine.step_number
        sums = accumulate_gradient(engine, batch, size, passes)
        if isinstance(batch, CrossBatch):
            examples, lengths = len(batch.bounds) - 1, batch.pairs.lengths
        else:
            examples, lengths = len(batch.contexts), batch.lengths
        measures: dict[str, Measure] = {"accuracy": (sums.hits, examples)}
        return StepWork(sums.loss / size, measures, int(lengths.sum()), training_flops(self._tower, lengths))

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        assert isinstance(module, DualEncoder | CrossEncoder)
        tokens = micro_batch_tokens if self._ranks.device.type == "cuda" else None
        answers = AnswerConfig(matches_questions=self._config.faq)
        scored: Iterable[Scores] = answer_scores(module, answers, self._valid_tokens, self._valid, tokens)
        if self._step == self.last_valid_step:  # They are the last that can be trusted.
            scored = list(scored)
            everyone = [example for own in self._valid.gather(scored) for example in own]
            self._ranks.on_first(partial(save_scores, everyone, self._run.held_out_scores))
        outcomes = collect(scored, self._valid)
        loss = float(np.mean([outcome.loss for outcome in outcomes if outcome.loss is not None]))
        summary = figures(outcomes, self._valid)
        return Validation({"loss": loss, **{name: summary[name] for name in METRICS if name in summary}})

    def probe_loss(self, module: nn.Module, lengths: list[int]) -> Tensor:
        texts, other = (pack(filler(side), self._ranks.device) for side in (lengths, [2]))
        loss: Tensor = (module(texts, other) if isinstance(module, DualEncoder) else module(texts))[0][0].sum()
        return loss
