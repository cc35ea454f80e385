"""Attention within each text of a packed row: a portable way, and CUDA kernels that are checked against it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from polyenc_core.console import warn
from polyenc_core.errors import first_line
from pretrain.model.packing import Packed

# So narrow that a kernel whose window is off by one fails the check.
_CHECKED_WINDOW = 3
_QUERY_BLOCK = 256
_BAND_BLOCK = 64
# Each takes the arguments of `portable_attention`.
Attention = Callable[[Tensor, Tensor, Tensor, Packed, float, float, int | None], Tensor]


def within_window(queries: range, keys: range, window: int, device: torch.device) -> Tensor:
    """[queries, keys]: whether the two positions are at most `window` apart."""
    rows, columns = (torch.arange(span.start, span.stop, device=device) for span in (queries, keys))
    return (rows[:, None] - columns).abs() <= window


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float, window: int | None) -> Tensor:
    """All are [texts, heads, length, width]."""
    attention, length = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale), query.shape[2]
    if window is None or length <= window + 1:
        return attention(query, key, value)
    outputs = []
    # Each block of queries reads only the keys near it, so time and memory grow linearly with the length.
    for start in range(0, length, _QUERY_BLOCK):
        queries = range(start, min(length, start + _QUERY_BLOCK))
        keys = range(max(0, start - window), min(length, queries.stop + window))
        q = query.narrow(2, start, len(queries))
        k, v = (part.narrow(2, keys.start, len(keys)) for part in (key, value))
        outputs.append(attention(q, k, v, attn_mask=within_window(queries, keys, window, query.device)))
    return torch.cat(outputs, 2)


def portable_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float, window: int | None = None
) -> Tensor:
    """All are [tokens, heads, width]. Texts of one length go through torch's kernel together."""
    outputs = [
        _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout, scale, window)
        .transpose(1, 2)
        .flatten(0, 1)
        for q, k, v in zip(packed.by_run(query), packed.by_run(key), packed.by_run(value), strict=True)
    ]
    return torch.cat(outputs)


def flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int,
    dropout: float, scale: float, window: int | None,
) -> Tensor:  # fmt: skip
    """One CUDA kernel for all lengths. `torch.nn.attention.varlen` wraps this operator, but without its dropout."""
    options = {"scale": scale, "window_size_left": window, "window_size_right": window}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, bounds, bounds, longest, longest, dropout, False, False, **options
    )[0]
    return output


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float, window: int | None = None
) -> Tensor:
    return flash_kernel(query, key, value, packed.bounds, packed.longest, dropout, scale, window)


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float, window: int | None = None
) -> Tensor:
    """torch's memory-efficient kernel takes all lengths at once too, and also runs in fp32 and before Ampere."""
    if window is not None:  # The kernel's window looks only backwards.
        return _banded_attention(query, key, value, packed, dropout, scale, window)
    sizes = packed.bounds, packed.bounds, packed.longest, packed.longest
    output: Tensor = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, *sizes, dropout, 0, True, scale=scale
    )[0]
    return output.squeeze(0)


def _band(packed: Packed, window: int, dtype: torch.dtype) -> Sequence[Tensor]:
    """The row in blocks: each block's queries, the keys around them, and the mask of their windows and texts."""
    tokens, device = len(packed.tokens), packed.tokens.device
    span, middle = range(-window, _BAND_BLOCK + window), slice(window, window + _BAND_BLOCK)
    starts = torch.arange(0, tokens, _BAND_BLOCK, device=device)
    keys = starts[:, None] + torch.arange(span.start, span.stop, device=device)
    # The places before the row, and those after it, count as two more texts.
    text, rows = torch.bucketize(keys, packed.bounds, right=True), keys.clamp(0, tokens - 1)
    is_seen = (text[:, middle, None] == text[:, None]) & within_window(range(_BAND_BLOCK), span, window, device)
    return rows[:, middle].contiguous(), rows, torch.where(is_seen, 0.0, -torch.inf).to(dtype)[:, None]


def _banded_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float, window: int
) -> Tensor:
    queries, keys, mask = packed.once(_band, window, query.dtype)
    q, k, v = (
        part.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)
        for part, rows in ((query, queries), (key, keys), (value, keys))
    )
    blocks = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    return blocks.transpose(1, 2).flatten(0, 1)[: len(query)]


def disagreement(
    kernel: Attention, device: torch.device, dtype: torch.dtype, width: int, has_window: bool = False
) -> str | None:
    """Why `kernel` cannot stand in for the portable attention, if it cannot."""
    lengths = np.array([1, 7, 7, 70, 130])
    packed = Packed.of(np.zeros(lengths.sum()), np.zeros(lengths.sum()), lengths, device)
    noise = torch.randn(4, int(lengths.sum()), 2, width, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def run(attention: Callable[..., Tensor], precision: torch.dtype, dropout: float) -> list[Tensor]:
        # As in a layer, they are slices of one product.
        inputs = noise[:3].transpose(0, 1).contiguous().to(precision).requires_grad_().unbind(1)
        output = attention(*inputs, packed, dropout, width**-0.5, _CHECKED_WINDOW if has_window else None)
        return [
            part.float() for part in (output.detach(), *torch.autograd.grad(output, inputs, noise[3].to(precision)))
        ]

    try:
        plain = run(portable_attention, torch.float32, 0.0)
        for fast, expected in zip(run(kernel, dtype, 0.0), plain, strict=True):
            if not (fast - expected).norm() <= 0.03 * expected.norm():
                return "its output or gradient differs"
        # The output is linear in the values, so these two sums agree only if backward replays forward's dropout.
        output, _, _, value_gradient = run(kernel, dtype, 0.5)
        gap = ((output * noise[3]).sum() - (value_gradient * noise[2]).sum()).abs()
        if not (gap <= 0.05 * output.norm() and (output - plain[0]).norm() >= 0.1 * plain[0].norm()):
            return "its dropout is wrong"
    except Exception as error:  # A private operator may fail in any way on another torch or GPU.
        return first_line(error)
    return None


class AttentionChoice(NamedTuple):
    attention: Attention
    why_not_flash: str | None


@cache
def choose_attention(device: torch.device, dtype: torch.dtype, width: int, has_window: bool) -> AttentionChoice:
    """The quickest kernel that passes its check here, for heads of this width."""
    if device.type != "cuda":
        return AttentionChoice(portable_attention, "it needs a GPU")

    def problem_of(kernel: Attention, name: str) -> str | None:
        # The check must leave the dropout of the pass that it interrupts as it was.
        with torch.random.fork_rng([device]), torch.inference_mode(False), torch.enable_grad():
            if problem := disagreement(kernel, device, dtype, width, has_window):
                warn(f"The {name} attention kernel is not used ({problem}). Results are right, but slower.")
        return problem

    if dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8:
        why_not_flash: str | None = "it needs half precision, and Ampere or later"
    elif not (why_not_flash := problem_of(flash_attention, "flash")):
        return AttentionChoice(flash_attention, None)
    has_failed = problem_of(efficient_attention, "memory-efficient")
    return AttentionChoice(portable_attention if has_failed else efficient_attention, why_not_flash)
