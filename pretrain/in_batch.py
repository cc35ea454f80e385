"""Objectives whose negatives are the other pairs of the global batch: their texts, and their loss over all ranks."""

from collections.abc import Sequence
from functools import partial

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
        sets=np.tile(batch.sets, 2),
        text_hashes=np.tile(batch.text_hashes, (2, 1)),
    )


def _text_hashes(texts: PairBatch) -> Ints:
    """Equal for texts that were the same before masking."""
    tokens = np.where(texts.targets == NOT_MASKED, texts.tokens, texts.targets).astype(np.uint64)
    starts = texts.lengths.cumsum() - texts.lengths
    positions = np.arange(len(tokens)) - np.repeat(starts, texts.lengths)
    hashes: Ints = np.add.reduceat(derive(tokens << np.uint64(32), positions), starts).view(np.int64)
    return hashes


def symmetric_loss(
    row: InBatch, texts: PairBatch, pairs_by_rank: Sequence[int], ranks: Ranks, exclude_self: bool
) -> Differentiate:
    """The mean of two cross-entropies: of each input's label among all labels, and each label's input among all inputs.

    `texts` are this rank's, from `split_pairs`. Two pairs with the same label, or the same input, are not each other's
    negatives, since both would be right. In prose each sentence is an input and also a label: with `exclude_self`, it
    is not its own negative.
    """
    first, pairs, all_pairs = sum(pairs_by_rank[: ranks.rank]), pairs_by_rank[ranks.rank], sum(pairs_by_rank)
    # [pairs, 4]: the input and the label as they were cut for this pair, and then as whole texts.
    hashes = np.hstack([_text_hashes(texts).reshape(2, pairs).T, texts.text_hashes[:pairs].view(np.int64)])
    local_hashes = to_device(hashes, ranks.device)
    all_hashes = joined_over_ranks(local_hashes, first, all_pairs, ranks)
    indices = torch.arange(all_pairs, device=ranks.device)
    targets = indices[first : first + pairs]

    def excluded(side: int, rows: slice) -> Tensor:
        same = (local_hashes[rows, None, :2] == all_hashes[:, :2]).any(-1)
        if exclude_self:
            same |= local_hashes[rows, None, 2 + side] == all_hashes[:, 3 - side]
        return same & (targets[rows, None] != indices)

    def scores(side: Encoded, others: Tensor) -> Tensor:
        return torch.as_tensor(row.scores(side[0], others))

    find_labels, find_inputs = (
        in_batch_loss(ranks, scores, 2 * all_pairs, first, all_pairs, targets, partial(excluded, side))
        for side in (0, 1)
    )

    def differentiate(sides: list[Encoded]) -> tuple[Sequence[Tensor], Sums]:
        ((vectors,),) = sides
        inputs, labels = vectors[:pairs], vectors[pairs:]
        (input_grad, label_grad), forward = find_labels([[inputs], [labels]])
        (label_grad_back, input_grad_back), backward = find_inputs([[labels], [inputs]])
        gradient = torch.cat([input_grad + input_grad_back, label_grad + label_grad_back])
        each = (torch.as_tensor(forward.each) + torch.as_tensor(backward.each)) / 2
        return [gradient], Sums(each.sum(), forward.hits, each)

    return differentiate
