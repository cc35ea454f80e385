"""BERT's layer: full attention and a feed-forward block, with a layer norm after each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.model.encoders.family import Parts
from pretrain.model.layers import DropoutKeys, PackedLayer, apply_dropout, is_active


class BertLayer(PackedLayer):
    def __init__(self, original: nn.Module, config: Any, parts: Callable[[Any], Parts]) -> None:
        super().__init__(original, config.hidden_size, config.num_attention_heads)
        self._parts = parts
        self._attention_dropout = parts(self).attention_dropout.p
        ends = parts(self).attention_end, parts(self).feed_forward_end
        self._dropout_widths = [self.width if is_active(dropout) else 0 for _, dropout, _ in ends]

    def _query_key_value(self, hidden: Tensor, features: Sequence[Tensor]) -> Sequence[Tensor]:
        linears = self._parts(self).query_key_value
        if not hidden.is_cuda:
            return [linear(hidden).unflatten(1, (self._heads, -1)) for linear in linears]
        # One product for Q, K and V. Joining the weights costs far less than reading `hidden` three times.
        weight = torch.cat([linear.weight for linear in linears])
        bias = torch.cat([linear.bias for linear in linears])
        joined: Tensor = nn.functional.linear(hidden, weight, bias).unflatten(1, (3, self._heads, -1))
        return joined.unbind(1)

    def _after_attention(self, attended: Tensor, hidden: Tensor, keys: Sequence[DropoutKeys | None]) -> Tensor:
        def add_and_norm(block: int, inner: Tensor, residual: Tensor) -> Tensor:
            linear, dropout, norm = (parts.attention_end, parts.feed_forward_end)[block]
            normed: Tensor = norm(apply_dropout(dropout, linear(inner), keys[block]) + residual)
            return normed

        parts = self._parts(self)
        hidden = add_and_norm(0, attended, hidden)
        return add_and_norm(1, parts.activation(parts.expand(hidden)), hidden)
