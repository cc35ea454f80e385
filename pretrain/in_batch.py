"""Objectives whose negatives are the other pairs of the global batch: their texts, and their loss over all ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from polyenc_core.arrays import Ints
from polyenc_core.draws import derive
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.gradient_cache import Differentiate, Encoded, Sums, in_batch_loss, joined_over_ranks
from pretrain.model.packing import to_device
from pretrain.objectives.objective import InBatch
from shards.blocks import concatenated_ranges
from shards.stream.batches import NOT_MASKED, PairBatch
from shards.tokenizer import SpecialTokens


def split_pairs(batch: PairBatch, special: SpecialTokens) -> PairBatch:
    """All inputs and then all labels, each wrapped as a text of its own, as in fine-tuning. They keep their masks.

    [CLS] a b [SEP] c [SEP]  [CLS] d [SEP] e [SEP]
    [CLS] a b [SEP]  [CLS] d [SEP]  [CLS] c [SEP]  [CLS] e [SEP]
    """
    pair_ends = batch.lengths.cumsum()
    pair_starts = pair_ends - batch.lengths
    middles = pair_starts + batch.label_starts - special.middle_in_first_segment
    text_starts = np.concatenate([pair_starts + len(special.prefix), middles + len(special.middle)])
    text_ends = np.concatenate([middles, pair_ends - len(special.suffix)])
    # The special tokens go after the batch's, so that each text is three ranges: prefix, text and suffix.
    wrapping = np.array([*special.prefix, *special.single_suffix], np.int32)
    starts, lengths = np.empty((2, len(text_starts), 3), np.int64)
    starts[:, 0], lengths[:, 0] = len(batch.tokens), len(special.prefix)
    starts[:, 1], lengths[:, 1] = text_starts, text_ends - text_starts
    starts[:, 2], lengths[:, 2] = len(batch.tokens) + len(special.prefix), len(special.single_suffix)
    kept, text_lengths = concatenated_ranges(starts.ravel(), lengths.ravel()), lengths.sum(1)
    return PairBatch(
        tokens=np.concatenate([batch.tokens, wrapping])[kept],
        segments=np.zeros(len(kept), np.int8),
        targets=np.concatenate([batch.targets, np.full_like(wrapping, NOT_MASKED)])[kept],
        lengths=text_lengths,
        is_false=np.zeros(len(text_lengths), bool),
        label_starts=text_lengths,
    )


def _text_hashes(texts: PairBatch) -> Ints:
    """Equal for texts that were the same before masking."""
    tokens = np.where(texts.targets == NOT_MASKED, texts.tokens, texts.targets).astype(np.uint64)
    starts = texts.lengths.cumsum() - texts.lengths
    positions = np.arange(len(tokens)) - np.repeat(starts, texts.lengths)
    hashes: Ints = np.add.reduceat(derive(tokens << np.uint64(32), positions), starts).view(np.int64)
    return hashes


def symmetric_loss(row: InBatch, texts: PairBatch, pairs_by_rank: Sequence[int], ranks: Ranks) -> Differentiate:
    """The mean of two cross-entropies: of each input's label among all labels, and each label's input among all inputs.

    `texts` are this rank's, from `split_pairs`. Two pairs with the same label, or the same input, are not each other's
    negatives, since both would be right.
    """
    first, pairs, all_pairs = sum(pairs_by_rank[: ranks.rank]), pairs_by_rank[ranks.rank], sum(pairs_by_rank)
    local_hashes = to_device(_text_hashes(texts).reshape(2, pairs).T, ranks.device)  # [pairs, input and label]
    all_hashes = joined_over_ranks(local_hashes, first, all_pairs, ranks)
    indices = torch.arange(all_pairs, device=ranks.device)
    targets = indices[first : first + pairs]

    def excluded(rows: slice) -> Tensor:
        return (local_hashes[rows, None] == all_hashes).any(-1) & (targets[rows, None] != indices)

    def scores(side: Encoded, others: Tensor) -> Tensor:
        return torch.as_tensor(row.scores(side[0], others))

    one_way = in_batch_loss(ranks, scores, 2 * all_pairs, first, all_pairs, targets, excluded)

    def differentiate(sides: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
        ((vectors,),) = sides
        inputs, labels = vectors[:pairs], vectors[pairs:]
        (input_grad, label_grad), forward = one_way([[inputs], [labels]])
        (label_grad_back, input_grad_back), backward = one_way([[labels], [inputs]])
        gradient = torch.cat([input_grad + input_grad_back, label_grad + label_grad_back])
        return [gradient], Sums((forward.loss + backward.loss) / 2, forward.hits)

    return differentiate
