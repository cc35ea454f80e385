"""Pre-training as the engine sees it: a rank's batch, its gradient, and validation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.config import PretrainConfig, open_sets
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.gradient_cache import Encoded, Side, Sums, cached_backward, in_order
from pretrain.engine.job import Measure, StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.in_batch import split_pairs, symmetric_loss
from pretrain.model.encoder import training_flops, tune_for_training
from pretrain.model.packing import chunks_needed, split_by_length
from pretrain.objectives import OBJECTIVES, cycle_of, in_every_pass, splits_pairs, trained_by
from pretrain.pretraining_model import PretrainingInputs, PretrainingModel, shape_of
from pretrain.starting_model import starting_model
from shards.stream.batches import NOT_MASKED, Cursor, PairBatch, PairStream
from shards.stream.masking import Masking

_SHOWN_PAIRS = 4
# A rank's sums over a step, by objective and measure, such as ("mlm", "loss").
Totals = dict[tuple[str, str], Tensor]


def _filler(lengths: list[int], mask_share: float = 0.0) -> PairBatch:
    """Pairs without meaning, for a rank with nothing to do and for measuring memory."""
    count, sizes = sum(lengths), np.array(lengths)
    targets = np.where(np.arange(count) < mask_share * count, 0, NOT_MASKED).astype(np.int32)
    tokens, segments = np.zeros(count, np.int32), np.zeros(count, np.int8)
    return PairBatch(tokens, segments, targets, sizes, np.zeros(len(sizes), bool), sizes)


def _count(name: str, batch: PairBatch) -> int:
    """What an objective's sums are over: its targets, or else the pairs, each of which is two texts."""
    row = OBJECTIVES[name]
    return len(batch.lengths) // 2 if row.in_batch else len(row.targets(batch)[0])


def _named(sums: Sums) -> dict[str, Tensor]:
    return {"loss": sums.loss, "accuracy": sums.hits}


class PretrainTask(Task):
    def __init__(
        self,
        config: PretrainConfig,
        run: RunFolder,
        ranks: Ranks,
        total_steps: int,
        probe: Callable[[Any, int], dict[str, float]] | None,
        cursors: list[Cursor],
    ) -> None:
        self._config, self._ranks, self._probe = config, ranks, probe
        sets = open_sets(config)
        original = starting_model(run.model_config, config.init, ranks.is_first, config.embedding_std)
        self.module = model = PretrainingModel(original)
        tune_for_training(original, config.activation_checkpointing, config.cpu_kernels)
        self.shape = shape_of(original.config, config, sets)
        self._model_config, self._head_of = original.config, model.head_of
        self._cycle, self._objectives = cycle_of(config.objectives), in_every_pass(config.objectives, model.heads)
        self.measures = tuple(f"{name}_{measure}" for name in self._objectives for measure in OBJECTIVES[name].measures)
        self.max_counts = 1 + len(self._objectives)
        self._tokenizer = sets[0].tokenizer
        masking = Masking(config.mask_share, config.mask_whole_words, config.final_mask_share, total_steps)
        stream = partial(PairStream, cut_apart=splits_pairs(config.objectives))
        self._stream = stream(sets, config.global_batch_tokens, config.seed, config.weights, masking, cursors=cursors)
        self._has_held_out = any(shard_set.manifest["valid"]["pairs"] for shard_set in sets)
        self.valid_steps = config.valid_steps if self._has_held_out or probe else None
        if self._has_held_out:
            # The seed and the share are fixed, so that steps and runs can be compared on the same masks.
            masking = Masking(config.final_mask_share or config.mask_share, config.mask_whole_words)
            self._held_out = stream(sets, config.valid_tokens, 0, config.weights, masking, "valid")

    def _corrupted(self, draw: Callable[..., PairBatch], objectives: list[str]) -> PairBatch:
        rows = [OBJECTIVES[name] for name in objectives]
        masks, false_labels = any(row.masks for row in rows), any(row.false_labels for row in rows)
        batch = draw(self._ranks.rank, self._ranks.size, masks=masks, false_labels=false_labels)
        for row in rows:
            batch = row.corrupt(batch, self._tokenizer)
        return split_pairs(batch, self._tokenizer.special_tokens) if splits_pairs(self._config.objectives) else batch

    def load(self, step: int) -> PairBatch:
        return self._corrupted(partial(self._stream.batch, step), self._cycle[step % len(self._cycle)])

    def _passes(self, batch: PairBatch, micro_batch_tokens: int) -> int:
        return chunks_needed([batch.lengths], micro_batch_tokens, self.shape.is_padded)

    def count(self, batch: PairBatch, micro_batch_tokens: int) -> list[int]:
        """The passes that it needs, and then each objective's number of targets."""
        targets = (_count(name, batch) for name in self._objectives)
        return [self._passes(batch, micro_batch_tokens), *targets]

    def accumulate(self, engine: Engine, batch: PairBatch, counts: NDArray[np.float64]) -> StepWork:
        """The step's loss adds up each trained objective's summed loss, divided by its count in the global batch."""
        trained, passes = self._cycle[(engine.step_number - 1) % len(self._cycle)], max(1, int(counts[:, 0].max()))
        count_by_rank = dict(zip(self._objectives, counts[:, 1:].T.astype(int).tolist(), strict=True))
        global_count = {name: max(1, sum(count_by_rank[name])) for name in trained}
        totals: Totals = {}
        forward = partial(self._losses, engine, global_count, totals)

        if in_batch := {name: row for name in trained if (row := OBJECTIVES[name].in_batch)}:
            # The contrastive loss needs the vectors of all micro-batches. The heads' losses join its backward passes.
            ((name, row),) = in_batch.items()
            contrastive_loss = symmetric_loss(row, batch, count_by_rank[name], self._ranks)
            side = Side(batch.lengths, batch.select, is_padded=self.shape.is_padded)
            encode = partial(self._vectors, engine)
            sums = cached_backward(engine, [side], passes, contrastive_loss, encode=encode, forward=forward)
            totals |= {(name, measure): value for measure, value in _named(sums).items()}
        else:
            for number, chunk in enumerate(split_by_length(batch.lengths, passes, self.shape.is_padded)):
                engine.seed_dropout(number)
                _, losses = forward(batch.select(chunk))
                engine.backward(reduce(torch.add, losses), last=number == passes - 1)

        local_count = {name: by_rank[self._ranks.rank] for name, by_rank in count_by_rank.items()}
        loss = reduce(torch.add, (totals[name, "loss"] / global_count[name] for name in trained))
        measures: dict[str, Measure] = {f"{name}_{key}": (totals[name, key], local_count[name]) for name, key in totals}
        return StepWork(loss, measures, len(batch.tokens), self._flops(batch, local_count))

    def _inputs(self, texts: PairBatch) -> PretrainingInputs:
        """A rank without texts runs a filler, since ZeRO needs the same passes on every rank."""
        return PretrainingInputs.of(texts if len(texts.lengths) else _filler([2]), self._objectives, self._ranks.device)

    def _losses(
        self, engine: Engine, global_count: dict[str, int], totals: Totals, texts: PairBatch
    ) -> tuple[list[Encoded], list[Tensor]]:
        """A micro-batch's vectors, and its part of each head's loss, such as MLM. Its sums are added to `totals`."""
        inputs, losses = self._inputs(texts), []
        outputs = engine.forward(inputs)
        for name, labels in inputs.labels.items():
            sums = OBJECTIVES[name].sums(outputs[name], labels)
            # ZeRO waits for a gradient of every head from every rank, so one that is not trained gets zeros.
            is_trained = name in global_count and len(texts.lengths) > 0
            losses.append(sums["loss"] / global_count[name] if is_trained else 0 * sums["loss"])
            for measure in OBJECTIVES[name].measures if name in global_count else ():
                totals[name, measure] = totals.get((name, measure), 0) + is_trained * sums[measure].detach().float()
        return [[outputs[name]] for name in inputs.in_batch], losses

    def _vectors(self, engine: Engine, texts: PairBatch) -> list[Encoded]:
        """Without targets, which spares the vocabulary's logits."""
        inputs = self._inputs(replace(texts, targets=np.full_like(texts.targets, NOT_MASKED)))
        outputs = engine.forward(inputs)
        return [[outputs[name]] for name in inputs.in_batch]

    def _flops(self, batch: PairBatch, counts: dict[str, int]) -> float:
        targets = {name: count for name, count in counts.items() if OBJECTIVES[name].head}
        outputs = None if splits_pairs(self._config.objectives) else sum(targets.values())
        heads = sum(count * self._head_of(name).multiplications(self._model_config) for name, count in targets.items())
        return training_flops(self._model_config, batch.lengths, outputs) + 6 * heads

    def _held_out_sums(self, module: nn.Module, name: str, batch: PairBatch, micro_batch_tokens: int) -> list[float]:
        """This rank's sum for each of an objective's measures."""
        row, device, totals = OBJECTIVES[name], self._ranks.device, np.zeros(len(OBJECTIVES[name].measures))
        chunks = split_by_length(batch.lengths, max(1, self._passes(batch, micro_batch_tokens)), self.shape.is_padded)
        all_inputs = (self._inputs(batch.select(chunk)) for chunk in chunks)
        if row.in_batch:  # All held-out pairs are each other's negatives, whichever rank has them.
            vectors = in_order([[module(inputs)[name]] for inputs in all_inputs], chunks, device)
            differentiate = symmetric_loss(row.in_batch, batch, self._ranks.gather(_count(name, batch)), self._ranks)
            with torch.enable_grad():
                sums = _named(differentiate([vectors])[1])
            return [float(sums[measure]) for measure in row.measures]
        for chunk, inputs in zip(chunks, all_inputs, strict=True):
            if len(chunk):
                sums = row.sums(module(inputs)[name], inputs.labels[name])
                totals += [float(sums[measure]) for measure in row.measures]
        return list(totals)

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        held_out = self._on_held_out(module, micro_batch_tokens) if self._has_held_out else Validation({})
        probed = self._probe(module.base_model, micro_batch_tokens) if self._probe else {}
        return Validation(held_out.metrics | probed, held_out.texts)

    def _on_held_out(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        """Each objective on inputs that no other has corrupted."""
        metrics, texts = {"loss": 0.0}, dict[str, str]()
        for name in trained_by(self._config.objectives):
            row, batch = OBJECTIVES[name], self._corrupted(self._held_out.first_step_without_repeats, [name])
            local_sums = [_count(name, batch), *self._held_out_sums(module, name, batch, micro_batch_tokens)]
            count, *totals = self._ranks.gather_numbers(local_sums).sum(0).tolist()
            metrics |= {f"{name}_{key}": total / max(count, 1) for key, total in zip(row.measures, totals, strict=True)}
            metrics["loss"] += metrics[f"{name}_loss"]
            if row.show and self._ranks.is_first and len(batch.lengths):
                few = batch.select(np.arange(len(batch.lengths))[:_SHOWN_PAIRS])
                logits = module(self._inputs(few))[name]
                texts |= row.show(few, logits, self._tokenizer)
        return Validation(metrics, texts)

    def probe_loss(self, module: nn.Module, lengths: list[int]) -> Tensor:
        inputs = self._inputs(_filler(lengths, self._config.mask_share))
        outputs = module(inputs)
        losses: list[Tensor] = [
            OBJECTIVES[name].sums(outputs[name], labels)["loss"] for name, labels in inputs.labels.items()
        ]
        return reduce(torch.add, [*losses, *(outputs[name].sum() for name in inputs.in_batch)])
