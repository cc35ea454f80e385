"""Pre-training as the engine sees it: a rank's batch, its gradient, and validation."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.config import PretrainConfig, open_sets
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.job import Measure, StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.model.encoder import training_flops, tune_for_training
from pretrain.model.packing import chunks_needed, split_by_length
from pretrain.objectives import OBJECTIVES, cycle_of, in_every_pass, trained_by
from pretrain.pretraining_model import PretrainingInputs, PretrainingModel, shape_of, starting_model
from shards.stream.batches import NOT_MASKED, PairBatch, PairStream
from shards.stream.masking import Masking

_SHOWN_PAIRS = 4


def _filler(lengths: list[int], mask_share: float = 0.0) -> PairBatch:
    """Pairs without meaning, for a rank with nothing to do and for measuring memory."""
    count = sum(lengths)
    targets = np.where(np.arange(count) < mask_share * count, 0, NOT_MASKED).astype(np.int32)
    return PairBatch(
        np.zeros(count, np.int32), np.zeros(count, np.int8), targets, np.array(lengths), np.zeros(len(lengths), bool)
    )


def _sums(logits: dict[str, Tensor], inputs: PretrainingInputs) -> dict[str, dict[str, Tensor]]:
    """By objective and then by measure, such as ["mlm"]["loss"]."""
    return {name: OBJECTIVES[name].sums(logits[name], labels) for name, labels in inputs.labels.items()}


class PretrainTask(Task):
    def __init__(self, config: PretrainConfig, run: RunFolder, ranks: Ranks, total_steps: int) -> None:
        self._config, self._ranks = config, ranks
        sets = open_sets(config)
        original = starting_model(run.model_config, config.init, announce=ranks.is_first)
        self.module = model = PretrainingModel(original)
        tune_for_training(original, config.activation_checkpointing, config.cpu_kernels)
        self.shape = shape_of(original.config, config, sets)
        self._model_config, self._heads = original.config, model.heads
        self._cycle, self._objectives = cycle_of(config.objectives), in_every_pass(config.objectives, model.heads)
        self.measures = tuple(f"{name}_{measure}" for name in self._objectives for measure in OBJECTIVES[name].measures)
        self.most_counts = 1 + len(self._objectives)
        self._tokenizer = sets[0].tokenizer
        masking = Masking(config.mask_share, config.mask_whole_words, config.final_mask_share, total_steps)
        self._stream = PairStream(sets, config.global_batch_tokens, config.seed, config.weights, masking)
        self.valid_steps = None
        if any(shard_set.manifest["valid"]["pairs"] for shard_set in sets):
            self.valid_steps = config.valid_steps
            # The seed and the share are fixed, so that steps and runs can be compared on the same masks.
            masking = Masking(config.final_mask_share or config.mask_share, config.mask_whole_words)
            self._held_out = PairStream(sets, config.valid_tokens, 0, config.weights, masking, "valid")

    def _corrupted(self, draw: Callable[..., PairBatch], objectives: list[str]) -> PairBatch:
        rows = [OBJECTIVES[name] for name in objectives]
        masks, false_labels = any(row.masks for row in rows), any(row.false_labels for row in rows)
        batch = draw(self._ranks.rank, self._ranks.size, masks=masks, false_labels=false_labels)
        for row in rows:
            batch = row.corrupt(batch, self._tokenizer)
        return batch

    def load(self, step: int) -> PairBatch:
        return self._corrupted(partial(self._stream.batch, step), self._cycle[step % len(self._cycle)])

    def count(self, batch: PairBatch, micro_batch_tokens: int) -> list[int]:
        """The passes that it needs, and then each objective's number of targets."""
        targets = (len(OBJECTIVES[name].targets(batch)[0]) for name in self._objectives)
        return [chunks_needed(len(batch.tokens), micro_batch_tokens), *targets]

    def accumulate(self, engine: Engine, batch: PairBatch, counts: NDArray[np.float64]) -> StepWork:
        device, trained = self._ranks.device, self._cycle[(engine.step_number - 1) % len(self._cycle)]
        own_count = dict(zip(self._objectives, counts[self._ranks.rank, 1:].tolist(), strict=True))
        global_count = dict(zip(self._objectives, counts[:, 1:].sum(0).clip(min=1).tolist(), strict=True))
        logged = [(name, measure) for name in trained for measure in OBJECTIVES[name].measures]
        totals = torch.zeros(len(logged), device=device)
        chunks = split_by_length(batch.lengths, max(1, int(counts[:, 0].max())))
        for number, chunk in enumerate(chunks):
            inputs = PretrainingInputs.of(batch.select(chunk) if len(chunk) else _filler([2]), self._objectives, device)
            engine.seed_dropout(number)
            sums, losses = _sums(engine.forward(inputs), inputs), []
            for name in self._objectives:
                if name in trained and len(chunk):
                    losses.append(sums[name]["loss"] / global_count[name])
                else:  # ZeRO waits for a gradient of every head, from every rank.
                    losses.append(0 * sums[name]["loss"])
            engine.backward(reduce(torch.add, losses), last=number == len(chunks) - 1)
            if len(chunk):
                totals += torch.stack([sums[name][measure] for name, measure in logged]).detach()
        total = dict(zip(logged, totals, strict=True))
        loss = reduce(torch.add, (total[name, "loss"] / global_count[name] for name in trained))
        measures: dict[str, Measure] = {f"{name}_{key}": (total[name, key], own_count[name]) for name, key in logged}
        flops = training_flops(self._model_config, batch.lengths, int(sum(own_count.values())))
        for name, count in own_count.items():
            flops += 6 * count * self._heads[OBJECTIVES[name].head].multiplications(self._model_config)
        return StepWork(loss, measures, len(batch.tokens), flops)

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        """Each objective on inputs of its own, which no other has corrupted."""
        metrics, texts = {"loss": 0.0}, dict[str, str]()
        for name in trained_by(self._config.objectives):
            row, batch = OBJECTIVES[name], self._corrupted(self._held_out.first_step_without_repeats, [name])
            own = np.zeros(1 + len(row.measures))
            chunks = split_by_length(batch.lengths, chunks_needed(len(batch.tokens), micro_batch_tokens))
            for chunk in filter(len, chunks):
                inputs = PretrainingInputs.of(batch.select(chunk), self._objectives, self._ranks.device)
                sums = row.sums(module(inputs)[name], inputs.labels[name])
                own += [len(inputs.labels[name]), *(float(sums[measure]) for measure in row.measures)]
            count, *totals = self._ranks.gather_numbers(own.tolist()).sum(0).tolist()
            metrics |= {f"{name}_{key}": total / max(count, 1) for key, total in zip(row.measures, totals, strict=True)}
            metrics["loss"] += metrics[f"{name}_loss"]
            if row.show and self._ranks.is_first and len(batch.lengths):
                few = batch.select(np.arange(len(batch.lengths))[:_SHOWN_PAIRS])
                logits = module(PretrainingInputs.of(few, self._objectives, self._ranks.device))[name]
                texts |= row.show(few, logits, self._tokenizer)
        return Validation(metrics, texts)

    def worst_case_loss(self, module: nn.Module, tokens: int) -> Tensor:
        longest = self.shape.longest_text
        batch = _filler([longest] * max(1, tokens // longest), self._config.mask_share)
        inputs = PretrainingInputs.of(batch, self._objectives, self._ranks.device)
        return reduce(torch.add, (sums["loss"] for sums in _sums(module(inputs), inputs).values()))
