"""Pre-training as the engine sees it: a rank's batch, its gradient, and validation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from polyenc_core.arrays import Ints
from pretrain.anchor import ANCHOR, Anchor
from pretrain.config import PretrainConfig, open_sets, set_weights, takes_turns
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.gradient_cache import Encoded, Side, Sums, cached_backward, in_order
from pretrain.engine.job import StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.in_batch import split_pairs, symmetric_loss
from pretrain.model.encoder import training_flops, tune_for_training
from pretrain.model.packing import chunks_needed, split_by_length, to_device
from pretrain.names import curve_names, probe_key
from pretrain.objectives import OBJECTIVES, cycle_of, in_every_pass, splits_pairs, trained_by
from pretrain.pretraining_model import PretrainingInputs, PretrainingModel, shape_of
from pretrain.starting_model import starting_model
from shards.stream.batches import NOT_MASKED, Cursor, PairBatch, PairStream
from shards.stream.masking import Masking

_SHOWN_PAIRS = 4
# A rank's sums and counts, by the names of their curves, such as mlm_loss and mlm_loss/reddit.
Totals = dict[str, tuple[Tensor, int]]
Probes = dict[str, Callable[[Any, int], dict[str, float]]]


def _filler(lengths: list[int], mask_share: float = 0.0) -> PairBatch:
    """Pairs without meaning, for a rank with nothing to do and for measuring memory."""
    count, sizes = sum(lengths), np.array(lengths)
    targets = np.where(np.arange(count) < mask_share * count, 0, NOT_MASKED).astype(np.int32)
    tokens, segments = np.zeros(count, np.int32), np.zeros(count, np.int8)
    zeros = np.zeros(len(sizes), np.int64)
    return PairBatch(tokens, segments, targets, sizes, zeros > 0, sizes, zeros, np.zeros((len(sizes), 2), np.uint64))


def _sets_of_targets(name: str, batch: PairBatch) -> Ints:
    """An objective's sums are over its targets, or else over the pairs, each of which is two texts."""
    if name == ANCHOR:
        return batch.sets
    if OBJECTIVES[name].in_batch:
        return batch.sets[: len(batch.sets) // 2]
    return np.repeat(batch.sets, batch.lengths)[OBJECTIVES[name].targets(batch)[0]]


def _named(sums: Sums) -> dict[str, Tensor]:
    return {"loss": sums.loss, "accuracy": sums.hits, "each": torch.as_tensor(sums.each)}


def _curves(name: str, set_names: list[str]) -> list[str]:
    measures = ("loss",) if name == ANCHOR else OBJECTIVES[name].measures
    return [f"{name}_{measure}" for measure in (*measures, *(f"loss/{set_name}" for set_name in set_names))]


def _add(totals: Totals, name: str, sums: dict[str, Tensor], texts: PairBatch, set_names: list[str]) -> None:
    """An objective's `sums` over these texts join the totals. Those of a filler count for nothing."""
    sets = _sets_of_targets(name, texts)
    parts = {key: (sums[key].detach().float() * bool(len(sets)), len(sets)) for key in sums.keys() - {"each"}}
    if len(set_names) == 1:
        parts[f"loss/{set_names[0]}"] = parts["loss"]
    elif (each := sums.get("each")) is not None:
        by_set = each.new_zeros(len(set_names)).index_add(0, to_device(sets, each.device), each[: len(sets)])
        counts = np.bincount(sets, minlength=len(set_names)).tolist()
        parts |= {f"loss/{key}": part for key, part in zip(set_names, zip(by_set, counts, strict=True), strict=True)}
    for key in _curves(name, set_names):
        if part := parts.get(key.removeprefix(f"{name}_")):
            totals[key] = (totals[key][0] + part[0], totals[key][1] + part[1]) if key in totals else part


class PretrainTask(Task):
    def __init__(
        self,
        config: PretrainConfig,
        run: RunFolder,
        ranks: Ranks,
        total_steps: int,
        probes: Probes,
        cursors: list[Cursor],
    ) -> None:
        self._config, self._ranks, self._probes = config, ranks, probes
        sets, self._set_names = open_sets(config), curve_names(config.data)
        held_out = open_sets(config, config.valid) or sets
        original = starting_model(run.model_config, config.init, ranks.is_first, config.embedding_std)
        self.module = model = PretrainingModel(original)
        tune_for_training(original, config.activation_checkpointing, config.cpu_kernels)
        self._anchor = Anchor(model.base_model, ranks.device) if config.anchor else None
        if self._anchor and original.config.tie_word_embeddings:
            # The softmax would move every word's embedding, and the anchor holds only those of the corpus.
            original.get_output_embeddings().trains_weight = False
        self.shape = shape_of(original.config, config, sets + held_out)
        self._model_config, self._head_of = original.config, model.head_of
        self._cycle, self._objectives = cycle_of(config.objectives), in_every_pass(config.objectives, model.heads)
        self._always = [ANCHOR] if self._anchor else []
        self._counted = self._objectives + self._always
        self.measures = tuple(key for name in self._counted for key in _curves(name, self._set_names))
        self.max_counts = 1 + len(self._counted)
        self._tokenizer = sets[0].tokenizer
        masking = Masking(config.mask_share, config.mask_whole_words, config.final_mask_share, total_steps)
        stream, weights = partial(PairStream, cut_apart=splits_pairs(config.objectives)), set_weights(config, sets)
        self._stream = stream(
            sets,
            config.global_batch_tokens,
            config.seed,
            weights,
            masking,
            cursors=cursors,
            one_set=takes_turns(vars(config)),
        )

        # Validation's seed and masks are fixed, so that steps and runs can be compared.
        self._held_out_names, self._held_out = curve_names(config.valid or config.data), None
        splits = ["valid" if shard_set.manifest["valid"]["pairs"] else "train" for shard_set in held_out]
        if config.valid:
            self._held_out = stream(held_out, config.valid_tokens, 0, [1] * len(held_out), Masking(), splits)
        elif "valid" in splits:
            masking = Masking(config.final_mask_share or config.mask_share, config.mask_whole_words)
            self._held_out = stream(sets, config.valid_tokens, 0, weights, masking, "valid")
        self.valid_steps = config.valid_steps if self._held_out or probes else None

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
        targets = (len(_sets_of_targets(name, batch)) for name in self._counted)
        return [self._passes(batch, micro_batch_tokens), *targets]

    def accumulate(self, engine: Engine, batch: PairBatch, counts: NDArray[np.float64]) -> StepWork:
        """The step's loss adds up each trained objective's summed loss, divided by its count in the global batch."""
        trained, passes = self._cycle[(engine.step_number - 1) % len(self._cycle)], max(1, int(counts[:, 0].max()))
        count_by_rank = dict(zip(self._counted, counts[:, 1:].T.astype(int).tolist(), strict=True))
        global_count = {name: max(1, sum(by_rank)) for name, by_rank in count_by_rank.items()}
        divisors: dict[str, float] = {name: global_count[name] for name in trained}
        divisors |= {name: global_count[name] / self._config.anchor for name in self._always}
        totals: Totals = {}
        forward = partial(self._losses, engine, divisors, totals)

        if in_batch := {name: row for name in trained if (row := OBJECTIVES[name].in_batch)}:
            # The contrastive loss needs the vectors of all micro-batches. The heads' losses join its backward passes.
            ((name, row),) = in_batch.items()
            contrastive_loss = symmetric_loss(row, batch, count_by_rank[name], self._ranks, self._config.exclude_self)
            side = Side(batch.lengths, batch.select, is_padded=self.shape.is_padded)
            encode = partial(self._vectors, engine)
            sums = cached_backward(engine, [side], passes, contrastive_loss, encode=encode, forward=forward)
            _add(totals, name, _named(sums), batch, self._set_names)
        else:
            for number, chunk in enumerate(split_by_length(batch.lengths, passes, self.shape.is_padded)):
                engine.seed_dropout(number)
                _, losses = forward(batch.select(chunk))
                engine.backward(reduce(torch.add, losses), last=number == passes - 1)

        local_count = {name: count_by_rank[name][self._ranks.rank] for name in self._objectives}
        loss = reduce(torch.add, (totals[f"{name}_loss"][0] / divisor for name, divisor in divisors.items()))
        flops = self._flops(batch, local_count)
        return StepWork(loss, dict(totals), len(batch.tokens), flops, self._chance(global_count))

    def _chance(self, counts: dict[str, int]) -> float | None:
        """The mean over a cycle of steps. An anchor may hold a healthy model at chance."""
        rows = [(OBJECTIVES[name], counts[name]) for step in self._cycle for name in step]
        losses = [row.chance(count, self.run_description["token_entropy"]) for row, count in rows if row.chance]
        is_telling = len(losses) == len(rows) and not self._anchor and not all(row.starts_slowly for row, _ in rows)
        return sum(losses) / len(self._cycle) if is_telling else None

    def _inputs(self, texts: PairBatch) -> PretrainingInputs:
        """A rank without texts runs a filler, since ZeRO needs the same passes on every rank."""
        texts = texts if len(texts.lengths) else _filler([2])
        return PretrainingInputs.of(texts, self._objectives, self._ranks.device, bool(self._anchor))

    def _sums(self, name: str, module: Any, inputs: PretrainingInputs, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._anchor and name == ANCHOR:
            each = self._anchor.losses(outputs[name], inputs.packed, module.base_model.dtype)
            return {"loss": each.sum(), "each": each.detach()}
        return OBJECTIVES[name].sums(outputs[name], inputs.labels[name])

    def _losses(
        self, engine: Engine, divisors: dict[str, float], totals: Totals, texts: PairBatch
    ) -> tuple[list[Encoded], list[Tensor]]:
        """A micro-batch's vectors, and its part of each head's loss, such as MLM. Its sums are added to `totals`."""
        inputs, losses = self._inputs(texts), []
        outputs = engine.forward(inputs)
        for name in (*inputs.labels, *self._always):
            sums = self._sums(name, self.module, inputs, outputs)
            # ZeRO waits for a gradient of every head from every rank, so one that is not trained gets zeros.
            is_trained = name in divisors and len(texts.lengths) > 0
            losses.append(sums["loss"] / divisors[name] if is_trained else 0 * sums["loss"])
            if name in divisors:
                _add(totals, name, sums, texts, self._set_names)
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

    def _held_out_totals(self, module: nn.Module, name: str, batch: PairBatch, micro_batch_tokens: int) -> Totals:
        totals: Totals = {}
        chunks = split_by_length(batch.lengths, max(1, self._passes(batch, micro_batch_tokens)), self.shape.is_padded)
        if row := name in OBJECTIVES and OBJECTIVES[name].in_batch:
            # All held-out pairs are each other's negatives, whichever rank has them.
            outputs = [[module(self._inputs(batch.select(chunk)))[name]] for chunk in chunks]
            pairs = self._ranks.gather(len(batch.lengths) // 2)
            differentiate = symmetric_loss(row, batch, pairs, self._ranks, self._config.exclude_self)
            with torch.enable_grad():
                _, sums = differentiate([in_order(outputs, chunks, self._ranks.device)])
            _add(totals, name, _named(sums), batch, self._held_out_names)
            return totals
        for texts in (batch.select(chunk) for chunk in chunks if len(chunk)):
            inputs = self._inputs(texts)
            _add(totals, name, self._sums(name, module, inputs, module(inputs)), texts, self._held_out_names)
        return totals

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        result = self._on_held_out(self._held_out, module, micro_batch_tokens) if self._held_out else Validation({})
        for name, probe in self._probes.items():
            for key, value in probe(module.base_model, micro_batch_tokens).items():
                result.metrics[probe_key(key, name, self._probes)] = value
        return result

    def _on_held_out(self, stream: PairStream, module: nn.Module, micro_batch_tokens: int) -> Validation:
        """Each objective on inputs that no other has corrupted."""
        metrics, texts = {"loss": 0.0}, dict[str, str]()
        for name in (*trained_by(self._config.objectives), *self._always):
            batch = self._corrupted(stream.first_step_without_repeats, [name] * (name in OBJECTIVES))
            keys, totals = (
                _curves(name, self._held_out_names),
                self._held_out_totals(module, name, batch, micro_batch_tokens),
            )
            local = [float(number) for key in keys for number in totals.get(key, (0, 0))]
            summed = zip(keys, self._ranks.gather_numbers(local).sum(0).reshape(-1, 2).tolist(), strict=True)
            metrics |= {key: total / max(count, 1) for key, (total, count) in summed if count or "/" not in key}
            metrics["loss"] += metrics[f"{name}_loss"] * (self._config.anchor if name == ANCHOR else 1)
            if (show := name in OBJECTIVES and OBJECTIVES[name].show) and self._ranks.is_first and len(batch.lengths):
                few = batch.select(np.arange(len(batch.lengths))[:_SHOWN_PAIRS])
                texts |= show(few, module(self._inputs(few))[name], self._tokenizer)
        return Validation(metrics, texts)

    def probe_loss(self, module: nn.Module, lengths: list[int]) -> Tensor:
        inputs = self._inputs(_filler(lengths, self._config.mask_share))
        outputs = module(inputs)
        losses = [self._sums(name, module, inputs, outputs)["loss"] for name in (*inputs.labels, *self._always)]
        return reduce(torch.add, [*losses, *(outputs[name].sum() for name in inputs.in_batch)])
