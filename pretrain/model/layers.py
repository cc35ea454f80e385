"""A BERT layer on packed texts. It runs the modules of Hugging Face's own layer, so the weights keep their names."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.attention import flash_kernel, flash_problem, portable_attention
from pretrain.model.cpu_kernels.attention import cpu_attention
from pretrain.model.dropout import draw_keys, keyed_dropout
from pretrain.model.encoders.family import Parts
from pretrain.model.packing import Packed


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Only marked sizes vary. Otherwise a process's second model would get its dropout probabilities as inputs.
    # The mix-order fusion guards on the number of tokens, so a small batch would compile a graph that is unchecked.
    return torch.compile(function, dynamic=False, options={"triton.mix_order_reduction": False})


class PackedLayer(nn.Module):
    def __init__(self, original: nn.Module, parts: Callable[[Any], Parts], heads: int) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.training = original.training
        self._parts, self._heads = parts, heads
        self.width = parts(self).expand.in_features
        self.checkpoints_activations = False
        self.is_compiled = False
        self.uses_cpu_kernels = False

    def flash_problem(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return flash_problem(device, dtype, self.width // self._heads)

    def forward(self, hidden: Tensor, packed: Packed, positions: Tensor | None = None) -> Tensor:
        """[tokens, width] to the same, or to the outputs at `positions` alone."""
        run = self._run_compiled if self.is_compiled and self.training and positions is None else self._run
        arguments = (hidden, packed) if positions is None else (hidden, packed, positions)
        if self.checkpoints_activations and self.training and torch.is_grad_enabled():
            # The kernel's check runs only once, so inside a checkpoint its tensors would be missing from the replay.
            self.flash_problem(hidden.device, hidden.dtype)
            # The reentrant kind makes ZeRO reduce a gradient twice.
            return torch.as_tensor(checkpoint(run, *arguments, use_reentrant=False))
        return run(*arguments)

    def _run(self, hidden: Tensor, packed: Packed, positions: Tensor | None = None) -> Tensor:
        if self.flash_problem(hidden.device, hidden.dtype):
            attended = self._portable_attention(hidden, packed)
        else:
            attended = self._flash_attention(hidden, packed.bounds, packed.longest)
        if positions is not None:
            # Once attention has mixed the tokens, the rest of the layer treats each by itself.
            attended, hidden = attended.index_select(0, positions), hidden.index_select(0, positions)
        return self._after_attention(attended, hidden)

    def _run_compiled(self, hidden: Tensor, packed: Packed) -> Tensor:
        """Only sizes that are marked as dynamic depend on the batch, so one graph serves all batches and layers."""
        if not (hidden.requires_grad and torch.is_grad_enabled()):
            # Frozen embeddings, and the first pass of gradient caching, would each compile a graph of their own.
            with torch.enable_grad():
                output = self._run_compiled(hidden.detach().requires_grad_(), packed)
            return output if torch.is_grad_enabled() else output.detach()
        keys = draw_keys(2, len(hidden), self.width, hidden.device)
        for tensor in (hidden, *(row_keys for row_keys, _ in keys)):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if self.flash_problem(hidden.device, hidden.dtype):
            # The portable attention's shapes never repeat, so it stays outside the graph.
            attended = self._portable_attention(hidden, packed)
            torch._dynamo.maybe_mark_dynamic(attended, 0)
            return _compiled(PackedLayer._after_attention)(self, attended, hidden, keys)
        # The compiler would take a plain number for a constant, so the longest length travels as a tensor's size.
        longest = hidden.new_empty(max(2, packed.longest), 0)
        for tensor in (packed.bounds, longest):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _compiled(PackedLayer._whole)(self, hidden, packed.bounds, longest, keys)

    def _whole(self, hidden: Tensor, bounds: Tensor, longest: Tensor, keys: list[tuple[Tensor, Tensor]]) -> Tensor:
        return self._after_attention(self._flash_attention(hidden, bounds, longest.shape[0]), hidden, keys)

    def _portable_attention(self, hidden: Tensor, packed: Packed) -> Tensor:
        parts = self._parts(self)
        query, key, value = (linear(hidden).unflatten(1, (self._heads, -1)) for linear in parts.query_key_value)
        dropout = parts.attention_dropout.p if self.training else 0.0
        attention = cpu_attention if self.uses_cpu_kernels and dropout and hidden.is_cpu else portable_attention
        return attention(query, key, value, packed, dropout, query.shape[-1] ** -0.5).flatten(1)

    def _flash_attention(self, hidden: Tensor, bounds: Tensor, longest: int) -> Tensor:
        parts = self._parts(self)
        # One product for Q, K and V. Joining the weights costs far less than reading `hidden` three times.
        weight = torch.cat([linear.weight for linear in parts.query_key_value])
        bias = torch.cat([linear.bias for linear in parts.query_key_value])
        query, key, value = nn.functional.linear(hidden, weight, bias).unflatten(1, (3, self._heads, -1)).unbind(1)
        dropout = parts.attention_dropout.p if self.training else 0.0
        return flash_kernel(query, key, value, bounds, longest, dropout, query.shape[-1] ** -0.5).flatten(1)

    def _after_attention(
        self, attended: Tensor, hidden: Tensor, keys: list[tuple[Tensor, Tensor]] | None = None
    ) -> Tensor:
        def add_and_norm(block: int, inner: Tensor, residual: Tensor) -> Tensor:
            linear, dropout, norm = (parts.attention_end, parts.feed_forward_end)[block]
            update = linear(inner)
            if dropout is not None:
                update = keyed_dropout(update, dropout.p, *keys[block]) if keys else dropout(update)
            normed: Tensor = norm(update + residual)
            return normed

        parts = self._parts(self)
        hidden = add_and_norm(0, attended, hidden)
        return add_and_norm(1, parts.activation(parts.expand(hidden)), hidden)
