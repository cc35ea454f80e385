"""CUDA's variable-length attention kernels for the CPU: their checks of the arguments, and their mathematics."""

import itertools
from functools import cache

import torch

from tests.gpu.cuda import CARD


def _check(query, key, value, bounds, key_bounds, longest, is_causal, is_flash):
    width = query.shape[-1]
    needs = {
        "an Ampere GPU or a newer one": CARD.major >= 8 or not is_flash,
        "one type": query.dtype == key.dtype == value.dtype,
        "fp16 or bf16": query.dtype in (torch.float16, torch.bfloat16) or not is_flash,
        "contiguous int32 bounds": bounds.dtype == key_bounds.dtype == torch.int32 and bounds.is_contiguous(),
        "a contiguous last dimension": query.stride(-1) == key.stride(-1) == value.stride(-1) == 1,
        "a head size that is a multiple of 8, up to 256": width % 8 == 0 and width <= 256,
        # The real kernel checks neither of these two, and leaves garbage in the rows that it misses.
        "bounds that cover every row": len(bounds) > 1 and bounds[-1] == len(query),
        "a bound on the longest text": (bounds.diff() <= longest).all(),
        "self-attention without a mask, in this simulation": bounds.equal(key_bounds) and not is_causal,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise RuntimeError(f"The attention kernel needs {need}")


def _outside_window(length, left, right):
    """Query i sees the keys from i - left to i + right, both included. None or a negative size is no limit."""
    offsets = torch.arange(length) - torch.arange(length)[:, None]
    left, right = (length if size is None or size < 0 else size for size in (left, right))
    return (offsets < -left) | (offsets > right)


def _texts(query, key, bounds, dropout, scale, seed, window):
    """Each text's rows, its attention weights [heads, queries, keys], and the factors by which dropout scales them."""
    generator = torch.Generator().manual_seed(seed)
    for rows in itertools.starmap(slice, itertools.pairwise(bounds.tolist())):
        scores = query[:, rows] @ key[:, rows].mT * scale
        weights = scores.masked_fill(_outside_window(scores.shape[-1], *window), -torch.inf).softmax(-1)
        kept = (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1
        yield rows, weights, kept


def _by_head(*tensors):
    return (tensor.transpose(0, 1).float() for tensor in tensors)


def _forward(
    query, key, value, bounds, key_bounds, longest, longest_key, dropout, is_causal, debug,
    *, scale=None, window_size_left=None, window_size_right=None, is_flash=True,
):  # fmt: skip
    _check(query, key, value, bounds, key_bounds, min(longest, longest_key), is_causal, is_flash)
    seed, output = int(torch.randint(2**31, ())) if dropout else 0, torch.empty_like(query)
    q, k, v = _by_head(query, key, value)
    window = window_size_left, window_size_right
    for rows, weights, kept in _texts(q, k, bounds, dropout, scale or q.shape[-1] ** -0.5, seed, window):
        output[rows] = ((weights * kept).to(query.dtype).float() @ v[:, rows]).transpose(0, 1)
    # The backward pass below needs no log-sum-exp, so only its shape is right.
    log_sum_exp, random_state = torch.zeros(q.shape[:2]), torch.tensor([seed, 0]).to(torch.uint64)
    return output, log_sum_exp, random_state, torch.empty((), dtype=torch.uint64), query.new_empty(0)


def _backward(
    gradient, query, key, value, output, log_sum_exp, bounds, key_bounds, longest, longest_key, dropout, is_causal,
    random_state, unused, *, scale=None, window_size_left=None, window_size_right=None, is_flash=True,
):  # fmt: skip
    _check(query, key, value, bounds, key_bounds, min(longest, longest_key), is_causal, is_flash)
    by_query, by_key, by_value = map(torch.empty_like, (query, key, value))
    g, q, k, v = _by_head(gradient, query, key, value)
    scale, window = scale or q.shape[-1] ** -0.5, (window_size_left, window_size_right)
    for rows, weights, kept in _texts(q, k, bounds, dropout, scale, int(random_state.long()[0]), window):
        by_weights = g[:, rows] @ v[:, rows].mT * kept
        by_logits = weights * (by_weights - (by_weights * weights).sum(-1, keepdim=True)) * scale
        by_query[rows] = (by_logits @ k[:, rows]).transpose(0, 1)
        by_key[rows] = (by_logits.mT @ q[:, rows]).transpose(0, 1)
        by_value[rows] = ((weights * kept).mT @ g[:, rows]).transpose(0, 1)
    return by_query, by_key, by_value


def _efficient_forward(query, key, value, bias, *rest, scale=None):
    assert bias is None
    output, log_sum_exp, *state, _ = _forward(query[0], key[0], value[0], *rest, scale=scale, is_flash=False)
    return output[None], log_sum_exp, *state, *rest[2:4]


def _efficient_backward(
    gradient, query, key, value, bias, output, bounds, key_bounds, longest, longest_key, log_sum_exp, dropout,
    seed, offset, mask_type, bias_needs_gradient, *, scale=None,
):  # fmt: skip
    tensors = (tensor[0] for tensor in (gradient, query, key, value, output))
    sizes = bounds, key_bounds, longest, longest_key
    gradients = _backward(*tensors, log_sum_exp, *sizes, dropout, mask_type, seed, offset, scale=scale, is_flash=False)
    return *(part[None] for part in gradients), None


@cache  # The kernels stay registered for as long as the library object lives.
def install():
    """This also works without the rest of the simulation, on plain CPU tensors."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
    library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
    return library
