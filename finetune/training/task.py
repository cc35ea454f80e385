"""Fine-tuning as the engine sees it: a rank's batch, its gradient, and validation."""

import time
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from finetune.config import FinetuneConfig
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.splitting import cached_training, cached_validation
from finetune.evaluation.metrics import METRICS
from finetune.evaluation.report import collect, mean_metrics
from finetune.evaluation.scoring import ModelScorer, Scores, save_scores
from finetune.formats import HELD_OUT_SCORES
from finetune.model.head_config import AnswerConfig
from finetune.model.texts import Texts
from finetune.model.towers import CrossEncoder, DualEncoder, Model, pack
from finetune.objectives import OBJECTIVES
from finetune.objectives.objective import Batch, Step, TrainingSet
from finetune.ragged import Ragged
from finetune.sources import open_source
from finetune.sources.source import StoredModel
from finetune.training.starting_model import read_configs, shape_of, starting_model
from polyenc_core.arrays import Ints
from polyenc_core.console import format_duration, log
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.gradient_cache import Side, Sums, cached_backward
from pretrain.engine.job import Measure, StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.model.encoder import training_flops, tune_for_training
from pretrain.model.packing import Packed, chunks_needed
from shards.tokenizer import TextTokenizer

_TIMED_TOKENS = 1000


def filler(lengths: list[int]) -> Texts:
    """Texts without meaning, for a rank with nothing to do and for measuring memory."""
    return Texts(Ragged.of(np.zeros(sum(lengths), np.int32), lengths))


def _side(texts: Texts, engine: Engine, model: Model) -> Side:
    def inputs(rows: Ints) -> Packed:
        return pack(texts.take(rows) if len(rows) else filler([2]), engine.ranks.device)

    return Side(texts.lengths, inputs, model.config.head.per_token, model.is_padded)


def passes_needed(config: FinetuneConfig, batch: Batch, limit: int, padded: bool) -> list[int]:
    """For each part of the batch."""
    parts = OBJECTIVES[config.objective].parts(batch, limit)
    return [chunks_needed([side.lengths for side in part.sides], limit, padded) for part in parts]


def accumulate_gradient(engine: Engine, config: FinetuneConfig, batch: Batch, passes: list[int]) -> Sums:
    """`passes` has, for each part, the most that any rank needs. A rank with fewer parts runs empty ones."""
    objective, step = OBJECTIVES[config.objective], Step(engine.module, config, engine.ranks)
    parts, sums = objective.parts(batch, engine.micro_batch_tokens), Sums(*torch.zeros(2, device=engine.ranks.device))
    empty = Batch([filler([]) for _ in batch.sides], 0, None)
    for number, count in enumerate(passes):
        part = parts[number] if number < len(parts) else empty
        sides, loss = [_side(texts, engine, step.model) for texts in part.sides], partial(objective.loss, step, part)
        sums = sums.plus(cached_backward(engine, sides, count, loss, sum(passes[:number]), number == len(passes) - 1))
    return sums


class FinetuneTask(Task):
    measures = ("accuracy",)

    def __init__(
        self, config: FinetuneConfig, run: RunFolder, ranks: Ranks, example_offset: int, held_out: int, steps: int
    ) -> None:
        self._config, self._ranks, self._run, self._step = config, ranks, run, 0
        head_config, self._tower = read_configs(run.model_config)
        self.shape = shape_of(head_config, self._tower, config)
        model = starting_model(open_source(str(config.init)), head_config, self._tower, config)
        for tower in model.towers.values():
            tune_for_training(tower, config.activation_checkpointing, config.cpu_kernels)
        self.module = model
        self._objective = OBJECTIVES[config.objective]
        self._data = TrainingSet(*cached_training(run.cache), head_config.text_format, example_offset, held_out)
        # A model that goes on to train on the held-out rows is kept as it ends.
        self.last_valid_step = config.all_rows_from if held_out else None
        self.best_by = None if self.last_valid_step else "recall@1"
        self._tokenizer = TextTokenizer.read(run.model_config)
        self._valid = EvaluationSet(cached_validation(run.cache), config.candidate_count, config.valid_examples, ranks)
        self.valid_steps = max(1, round(config.valid_epochs * len(self._data.examples) / config.global_batch_size))
        self.patience = config.patience
        self.max_counts = -(-config.global_batch_size // ranks.size)
        # A GPU is at the first logged step within seconds, and that says how long is left.
        if ranks.is_first and ranks.device.type == "cpu" and not run.checkpoints.steps():
            log(f"Training will take roughly {format_duration(self._estimated_seconds(steps))}, unless it stops early.")

    def _estimated_seconds(self, steps: int) -> float:
        """From one pass without gradients. A step's backward pass takes twice as long, and a validation has none."""
        assert self.valid_steps
        lengths = np.concatenate([side.lengths for side in self.load(0).sides])
        sample = np.sort(lengths[:: max(1, lengths.sum() // _TIMED_TOKENS)])
        with torch.no_grad(), torch.random.fork_rng([]):
            for texts in (sample[:1], sample):  # The first warms it up.
                started = time.perf_counter()
                self.probe_loss(self.module, texts.tolist())
        per_step = (time.perf_counter() - started) * lengths.sum() / sample.sum()
        valid, batch = self._valid, self._config.global_batch_size
        validation = max(len(valid.rows), (len(valid.examples.pool) + len(valid.examples.stored_questions)) / 2) / batch
        return float(
            per_step * (3 * steps + validation * (min(steps, self.last_valid_step or steps) / self.valid_steps + 4))
        )

    def load(self, step: int) -> Batch:
        return self._objective.batch(self._data, self._config, step, self._ranks.rank, self._ranks.size)

    def count(self, batch: Batch, micro_batch_tokens: int) -> list[int]:
        return passes_needed(self._config, batch, micro_batch_tokens, self.shape.is_padded)

    def accumulate(self, engine: Engine, batch: Batch, counts: NDArray[np.float64]) -> StepWork:
        self._step, lengths = engine.step_number, np.concatenate([side.lengths for side in batch.sides])
        loss, hits, _ = accumulate_gradient(engine, self._config, batch, [int(most) for most in counts.max(0) if most])
        measures: dict[str, Measure] = {"accuracy": (hits, batch.examples)}
        flops = training_flops(self._tower, lengths)
        return StepWork(loss / self._config.global_batch_size, measures, int(lengths.sum()), flops)

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        assert isinstance(module, DualEncoder | CrossEncoder)
        tokens = micro_batch_tokens if self._ranks.device.type == "cuda" else None
        answers = AnswerConfig(self._objective.matches_questions, passages=self._config.passages)
        scored: Iterable[Scores] = ModelScorer(StoredModel(module, self._tokenizer, "", answers), tokens)(self._valid)
        if self._step == self.last_valid_step:  # Save these scores: after this step the validation rows are trained on.
            scored = list(scored)
            everyone = [example for part in self._valid.gather(scored) for example in part]
            self._ranks.on_first(partial(save_scores, everyone, self._run.path / HELD_OUT_SCORES))
        outcomes = collect(scored, self._valid)
        loss = float(np.mean([outcome.loss for outcome in outcomes if outcome.loss is not None]))
        summary = mean_metrics(outcomes, self._valid)
        return Validation({"loss": loss, **{name: summary[name] for name in METRICS if name in summary}})

    def probe_loss(self, module: nn.Module, lengths: list[int]) -> Tensor:
        sides = [lengths] if self._config.head.reads_pairs else [lengths, [2]]
        loss: Tensor = module(*(pack(filler(side), self._ranks.device) for side in sides))[0][0].sum()
        return loss
