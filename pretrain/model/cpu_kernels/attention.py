"""Attention with dropout on a CPU, where torch has no fused kernel for it and its fallback is several times slower."""

from typing import Any

import torch
from torch import Tensor

from pretrain.model.attention import within_window
from pretrain.model.cpu_kernels.dropout import draw_kept
from pretrain.model.packing import Packed

Runs = tuple[tuple[int, int], ...]


def _head_major_indices(packed: Packed, heads: int) -> Tensor:
    """Where each row of [tokens * heads, width] goes, so that each head of each text is one matrix."""
    lengths = packed.bounds.diff().long()
    starts = torch.arange(len(packed.positions)) - packed.positions
    steps = lengths.repeat_interleave(lengths)[:, None] * torch.arange(heads)
    return ((starts * heads + packed.positions)[:, None] + steps).flatten()


def _matrices(rows: Tensor, runs: Runs) -> list[Tensor]:
    """Head-major rows as a view [texts * heads, length, width] for each run."""
    parts = rows.split([count * length for count, length in runs])
    return [part.view(count, length, -1) for part, (count, length) in zip(parts, runs, strict=True)]


def _squares(values: Tensor, runs: Runs) -> list[Tensor]:
    parts = values.split([count * length * length for count, length in runs])
    return [part.view(count, length, length) for part, (count, length) in zip(parts, runs, strict=True)]


class _Attention(torch.autograd.Function):
    """One node for all runs, whose products write into shared buffers."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packed: Packed,
        dropout: float,
        scale: float,
        window: int | None,
    ) -> Tensor:
        shape, heads = query.shape, query.shape[1]
        runs = tuple((texts * heads, length) for texts, length in packed.runs)
        indices = _head_major_indices(packed, heads)
        order = torch.empty_like(indices).index_copy_(0, indices, torch.arange(len(indices)))
        query, key, value = (part.flatten(0, 1).index_select(0, order).float() for part in (query, key, value))
        # The scales go on the factors that are smallest.
        query *= scale
        value /= 1 - dropout
        kept = draw_kept(sum(count * length * length for count, length in runs), dropout)
        weights, output = torch.empty(len(kept)), torch.empty_like(query)
        rows = (_matrices(part, runs) for part in (query, key, value, output))
        for q, k, v, out, weight, keep in zip(*rows, _squares(weights, runs), _squares(kept, runs), strict=True):
            scores, text = torch.bmm(q, k.mT), range(q.shape[1])
            if window is not None and len(text) > window + 1:
                # These weights become zero, so the backward pass needs no mask.
                scores.masked_fill_(~within_window(text, text, window, q.device), -torch.inf)
            torch.softmax(scores, -1, out=weight)
            torch.bmm(keep.float().mul_(weight), v, out=out)
        context.save_for_backward(query, key, value, weights, kept, indices, order)
        context.settings = runs, dropout, scale
        return output.index_select(0, indices).view(shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights, kept, indices, order = context.saved_tensors
        runs, dropout, scale = context.settings
        d_output = gradient.flatten(0, 1).index_select(0, order)
        d_query, d_key, d_value = (torch.empty_like(query) for _ in range(3))
        rows = (_matrices(part, runs) for part in (query, key, value, d_output, d_query, d_key, d_value))
        for q, k, v, d_out, d_q, d_k, d_v, weight, keep in zip(
            *rows, _squares(weights, runs), _squares(kept, runs), strict=True
        ):
            dropped = keep.float().mul_(weight)
            torch.bmm(dropped.mT, d_out, out=d_v)
            # Softmax's gradient is w * d - w * sum(w * d), and w * d is the same before and after the dropout.
            d_scores = torch.bmm(d_out, v.mT).mul_(dropped)
            d_scores.addcmul_(weight, d_scores.sum(-1, keepdim=True), value=-1)
            torch.bmm(d_scores, k, out=d_q)
            torch.bmm(d_scores.mT, q, out=d_k)
        d_query *= scale
        d_value /= 1 - dropout
        parts = (part.index_select(0, indices).view(gradient.shape) for part in (d_query, d_key, d_value))
        return *parts, None, None, None, None


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float, window: int | None = None
) -> Tensor:
    """All are [tokens, heads, width]. It computes in fp32."""
    output: Tensor = _Attention.apply(query, key, value, packed, dropout, scale, window)  # type: ignore[no-untyped-call]
    return output.to(query.dtype)
