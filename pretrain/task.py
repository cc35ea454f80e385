"""Pre-training as the engine sees it: a step's share, its gradient, and validation."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.blueprint import shape_of, starting_model
from pretrain.config import PretrainConfig
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.job import Measure, StepWork, Task, Validation
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.zero.engine import Engine
from pretrain.job import open_sets
from pretrain.model.encoder import training_flops, tune_for_training
from pretrain.model.packing import chunks_needed, split_by_length
from pretrain.model.vocabulary_loss import summed_loss
from pretrain.objectives import PretrainingInputs, PretrainingModel
from shards.stream.batches import NOT_MASKED, PairBatch, PairStream

_SHOWN_FILLINGS = 4


def _filler(lengths: list[int], mask_share: float = 0.0) -> PairBatch:
    """Pairs without meaning, for a rank with nothing to do and for measuring memory."""
    count = sum(lengths)
    targets = np.where(np.arange(count) < mask_share * count, 0, NOT_MASKED).astype(np.int32)
    return PairBatch(
        np.zeros(count, np.int32), np.zeros(count, np.int8), targets, np.array(lengths), np.zeros(len(lengths), bool)
    )


class PretrainTask(Task):
    measures = ("mlm_loss", "mlm_accuracy", "next_loss", "next_accuracy")
    most_counts = 3

    def __init__(self, config: PretrainConfig, run: RunFolder, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        sets = open_sets(config)
        stock = starting_model(run.blueprint, config.init, announce=ranks.is_first)
        self._bert = stock.config
        self.module = PretrainingModel(stock)
        tune_for_training(stock, config.activation_checkpointing)
        self.shape = shape_of(stock.config, config, sets)
        self._tokenizer = sets[0].tokenizer
        self._stream = PairStream(sets, config.global_batch_tokens, config.seed, config.weights, config.mask_share)
        self.valid_steps = None
        if any(shard_set.manifest["valid"]["pairs"] for shard_set in sets):
            self.valid_steps = config.valid_steps
            # The seed is fixed, so that runs can be compared on the same masks.
            self._held_out = PairStream(sets, config.valid_tokens, 0, config.weights, config.mask_share, "valid")

    def _objectives(self, step: int) -> tuple[bool, bool]:
        """Whether a step, counted from 0, trains MLM, and whether it trains next prediction."""
        if self._config.objectives == "alternate":
            return step % 2 == 0, step % 2 == 1
        return True, self._config.objectives == "joint"

    def load(self, step: int) -> PairBatch:
        masks, false_labels = self._objectives(step)
        return self._stream.batch(step, self._ranks.rank, self._ranks.size, masks=masks, false_labels=false_labels)

    def count(self, share: PairBatch, micro_batch_tokens: int) -> tuple[int, int, int]:
        masked = int((share.targets != NOT_MASKED).sum())
        return masked, len(share.lengths), chunks_needed(len(share.tokens), micro_batch_tokens)

    def accumulate(self, engine: Engine, share: PairBatch, counts: NDArray[np.float64]) -> StepWork:
        trains_next = self._objectives(engine.step_number - 1)[1]
        masked, pairs = int(counts[self._ranks.rank, 0]), len(share.lengths) if trains_next else 0
        all_masked, all_pairs = (max(1.0, float(total)) for total in counts[:, :2].sum(0))
        chunks = split_by_length(share.lengths, max(1, int(counts[:, 2].max())))
        sums = torch.zeros(4, device=self._ranks.device)
        for number, chunk in enumerate(chunks):
            inputs = PretrainingInputs.of(share.select(chunk) if len(chunk) else _filler([2]), self._ranks.device)
            engine.seed_dropout(number)
            token_logits, next_logits = engine.forward(inputs)
            mlm_loss, mlm_right = summed_loss(token_logits, inputs.masked_tokens)
            next_loss, next_right = (
                part * (trains_next and len(chunk) > 0) for part in summed_loss(next_logits, inputs.is_false)
            )
            del token_logits
            engine.backward(mlm_loss / all_masked + next_loss / all_pairs, last=number == len(chunks) - 1)
            sums += torch.stack([mlm_loss, mlm_right, next_loss, next_right]).detach()
        measures: dict[str, Measure] = dict(
            zip(self.measures, zip(sums, (masked, masked, pairs, pairs), strict=True), strict=True)
        )
        width = self._bert.hidden_size
        flops = training_flops(self._bert, share.lengths, masked + len(share.lengths))
        flops += 6.0 * masked * width * (width + self._bert.vocab_size)
        return StepWork(sums[0] / all_masked + sums[2] / all_pairs, measures, len(share.tokens), flops)

    def validate(self, module: nn.Module, micro_batch_tokens: int) -> Validation:
        """Each objective on inputs of its own: masks with true labels, and false labels without masks."""
        metrics: dict[str, float] = {}
        texts = {}
        for name in ("mlm",) if self._config.objectives == "mlm" else ("mlm", "next"):
            is_mlm = name == "mlm"
            share = self._held_out.first_step_without_repeats(
                self._ranks.rank, self._ranks.size, masks=is_mlm, false_labels=not is_mlm
            )
            sums = np.zeros(3)
            for chunk in filter(
                len, split_by_length(share.lengths, chunks_needed(len(share.tokens), micro_batch_tokens))
            ):
                inputs = PretrainingInputs.of(share.select(chunk), self._ranks.device)
                targets = inputs.masked_tokens if is_mlm else inputs.is_false
                sums += [*map(float, summed_loss(module(inputs)[0 if is_mlm else 1], targets)), len(targets)]
            loss, right, count = self._ranks.gather_numbers(sums.tolist()).sum(0).tolist()
            metrics |= {f"{name}_loss": loss / max(count, 1), f"{name}_accuracy": right / max(count, 1)}
            if is_mlm and self._ranks.is_first and len(share.lengths):
                texts["mask_fillings"] = self._fillings(
                    module, share.select(np.arange(len(share.lengths))[:_SHOWN_FILLINGS])
                )
        return Validation({"loss": metrics["mlm_loss"] + metrics.get("next_loss", 0.0), **metrics}, texts)

    def _fillings(self, module: nn.Module, batch: PairBatch) -> str:
        guesses = iter(module(PretrainingInputs.of(batch, self._ranks.device))[0].argmax(-1).tolist())
        decode, ends = self._tokenizer.decode, batch.lengths.cumsum()[:-1]
        lines = ["Each predicted token is shown as {truth → guess}."]
        for tokens, targets in zip(np.split(batch.tokens, ends), np.split(batch.targets, ends), strict=True):
            words, start = [], 0
            for place in np.flatnonzero(targets != NOT_MASKED).tolist():
                words += [decode(tokens[start:place]), f"{{{decode([targets[place]])} → {decode([next(guesses)])}}}"]
                start = place + 1
            lines.append(" ".join(filter(None, [*words, decode(tokens[start:])])))
        return "\n\n".join(lines)

    def worst_case_loss(self, module: nn.Module, tokens: int) -> Tensor:
        longest = self.shape.longest_text
        inputs = PretrainingInputs.of(
            _filler([longest] * max(1, tokens // longest), self._config.mask_share), self._ranks.device
        )
        return summed_loss(module(inputs)[0], inputs.masked_tokens)[0]
