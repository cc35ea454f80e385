"""Pre-training as the engine sees it: a rank's batch, its gradient, and validation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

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
from pretrain.probe import Probe
from pretrain.starting_model import starting_model
from shards.stream.batches import NOT_MASKED, Cursor, PairBatch, PairStream
from shards.stream.masking import Masking

_SHOWN_PAIRS = 4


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


def _sums(logits: dict[str, Tensor], inputs: PretrainingInputs) -> dict[str, dict[str, Tensor]]:
    """By objective and then by measure, such as ["mlm"]["loss"]."""
    return {name: OBJECTIVES[name].sums(logits[name], labels) for name, labels in inputs.labels.items()}


class PretrainTask(Task):
    def __init__(
        self,
        config: PretrainConfig,
        run: RunFolder,
        ranks: Ranks,
        total_steps: int,
        probe: Probe | None,
        cursors: list[Cursor],
    ) -> None:
        self._config, self._ranks = config, ranks
        sets = open_sets(config)
        original = starting_model(run.model_config, config.init, ranks.is_first, config.embedding_std)
        self.module = model = PretrainingModel(original)
        tune_for_training(original, config.activation_checkpointing, config.cpu_kernels)
        self.shape = shape_of(original.config, config, sets)
        self._model_config, self._head_of = original.config, model.head_of
        self._cycle, self._objectives = cycle_of(config.objectives), in_every_pass(config.objectives, model.heads)
        self.measures = tuple(f"{name}_{measure}" for name in self._objectives for measure in OBJECTIVES[name].measures)
        self.most_counts = 1 + len(self._objectives)
        self._tokenizer = sets[0].tokenizer
        masking = Masking(config.mask_share, config.mask_whole_words, config.final_mask_share, total_steps)
        stream = partial(PairStream, cut_apart=splits_pairs(config.objectives))
        self._stream = stream(sets, config.global_batch_tokens, config.seed, config.weights, masking, cursors=cursors)
        self._probe = probe.start(run.model_config, ranks) if probe else None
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
        device, trained = self._ranks.device, self._cycle[(engine.step_number - 1) % len(self._cycle)]
        passes = max(1, int(counts[:, 0].max()))
        count_by_rank = dict(zip(self._objectives, counts[:, 1:].T.astype(int).tolist(), strict=True))
        global_count = {name: max(1, sum(by_rank)) for name, by_rank in count_by_rank.items()}
        logged = [(name, measure) for name in trained if OBJECTIVES[name].head for measure in OBJECTIVES[name].measures]
        totals = torch.zeros(len(logged), device=device)

        def forward(texts: PairBatch) -> tuple[list[Encoded], list[Tensor]]:
            """A micro-batch's vectors, and its part of each head's loss."""
            is_filler, will_be_replayed = not len(texts.lengths), not torch.is_grad_enabled()
            if will_be_replayed:  # Only its vectors are needed, so it is spared the vocabulary's logits.
                texts = replace(texts, targets=np.full_like(texts.targets, NOT_MASKED))
            inputs = PretrainingInputs.of(_filler([2]) if is_filler else texts, self._objectives, device)
            outputs, losses = engine.forward(inputs), []
            sums = _sums(outputs, inputs)
            for name in sums:
                if name in trained and not is_filler:
                    losses.append(sums[name]["loss"] / global_count[name])
                else:  # ZeRO waits for a gradient of every head, from every rank.
                    losses.append(0 * sums[name]["loss"])
            if logged and not is_filler and not will_be_replayed:
                totals.add_(torch.stack([sums[name][measure] for name, measure in logged]).detach())
            return [[outputs[name]] for name in inputs.in_batch], losses

        total: dict[tuple[str, str], Tensor] = {}
        if in_batch := {name: row for name in trained if (row := OBJECTIVES[name].in_batch)}:
            ((name, row),) = in_batch.items()
            differentiate = symmetric_loss(row, batch, count_by_rank[name], self._ranks)
            side = Side(batch.lengths, batch.select, is_padded=self.shape.is_padded)
            sums = cached_backward(engine, [side], passes, differentiate, forward=forward)
            total = {(name, measure): value for measure, value in _named(sums).items()}
        else:
            for number, chunk in enumerate(split_by_length(batch.lengths, passes, self.shape.is_padded)):
                engine.seed_dropout(number)
                engine.backward(reduce(torch.add, forward(batch.select(chunk))[1]), last=number == passes - 1)
        total |= zip(logged, totals, strict=True)
        own_count = {name: by_rank[self._ranks.rank] for name, by_rank in count_by_rank.items()}
        loss = reduce(torch.add, (total[name, "loss"] / global_count[name] for name in trained))
        measures: dict[str, Measure] = {f"{name}_{key}": (total[name, key], own_count[name]) for name, key in total}
        return StepWork(loss, measures, len(batch.tokens), self._flops(batch, own_count))

    def _flops(self, batch: PairBatch, counts: dict[str, int]) -> float:
        targets = {name: count for name, count in counts.items() if OBJECTIVES[name].head}
        outputs = None if splits_pairs(self._config.objectives) else sum(targets.values())
        heads = sum(count * self._head_of(name).multiplications(self._model_config) for name, count in targets.items())
        return training_flops(self._model_config, batch.lengths, outputs) + 6 * heads

    def _held_out_sums(self, module: nn.Module, name: str, batch: PairBatch, micro_batch_tokens: int) -> list[float]:
        """This rank's sum for each of an objective's measures."""
        row, device, own = OBJECTIVES[name], self._ranks.device, np.zeros(len(OBJECTIVES[name].measures))
        chunks = split_by_length(batch.lengths, max(1, self._passes(batch, micro_batch_tokens)), self.shape.is_padded)
        micro_batches = (batch.select(chunk) if len(chunk) else _filler([2]) for chunk in chunks)
        all_inputs = (PretrainingInputs.of(texts, self._objectives, device) for texts in micro_batches)
        if row.in_batch:  # All held-out pairs are each other's negatives, whichever rank has them.
            vectors = in_order([[module(inputs)[name]] for inputs in all_inputs], chunks, device)
            differentiate = symmetric_loss(row.in_batch, batch, self._ranks.gather(_count(name, batch)), self._ranks)
            with torch.enable_grad():
                sums = _named(differentiate([vectors])[1])
            return [float(sums[measure]) for measure in row.measures]
        for chunk, inputs in zip(chunks, all_inputs, strict=True):
            if len(chunk):
                sums = row.sums(module(inputs)[name], inputs.labels[name])
                own += [float(sums[measure]) for measure in row.measures]
        return list(own)

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        held_out = self._on_held_out(module, micro_batch_tokens) if self._has_held_out else Validation({})
        probed = self._probe(module.base_model, micro_batch_tokens) if self._probe else {}
        return Validation(held_out.metrics | probed, held_out.texts)

    def _on_held_out(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        """Each objective on inputs of its own, which no other has corrupted."""
        metrics, texts = {"loss": 0.0}, dict[str, str]()
        for name in trained_by(self._config.objectives):
            row, batch = OBJECTIVES[name], self._corrupted(self._held_out.first_step_without_repeats, [name])
            own = [_count(name, batch), *self._held_out_sums(module, name, batch, micro_batch_tokens)]
            count, *totals = self._ranks.gather_numbers(own).sum(0).tolist()
            metrics |= {f"{name}_{key}": total / max(count, 1) for key, total in zip(row.measures, totals, strict=True)}
            metrics["loss"] += metrics[f"{name}_loss"]
            if row.show and self._ranks.is_first and len(batch.lengths):
                few = batch.select(np.arange(len(batch.lengths))[:_SHOWN_PAIRS])
                logits = module(PretrainingInputs.of(few, self._objectives, self._ranks.device))[name]
                texts |= row.show(few, logits, self._tokenizer)
        return Validation(metrics, texts)

    def probe_loss(self, module: nn.Module, lengths: list[int]) -> Tensor:
        batch = _filler(lengths, self._config.mask_share)
        inputs = PretrainingInputs.of(batch, self._objectives, self._ranks.device)
        outputs = module(inputs)
        losses = [sums["loss"] for sums in _sums(outputs, inputs).values()]
        return reduce(torch.add, [*losses, *(outputs[name].sum() for name in inputs.in_batch)])
