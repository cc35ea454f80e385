"""ModernBERT's layer: rotary positions, a sliding window or none, a gated feed-forward block, and norms before both."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.modernbert.modeling_modernbert import ModernBertRotaryEmbedding

from pretrain.model.layers import DropoutKeys, PackedLayer, apply_dropout, is_active
from pretrain.model.packing import Packed, to_device


@cache
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return to_device(np.array(frequencies, np.float32), device)


def _rotary_tables(packed: Packed, frequencies: tuple[float, ...], scale: float) -> Sequence[Tensor]:
    angles = packed.positions[:, None, None] * _on_device(frequencies, packed.positions.device)
    tables = angles.cos(), angles.sin()
    return tables if scale == 1 else [scale * table for table in tables]


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """RoPE, in fp32: a head's halves (x, y) become (x cos - y sin, y cos + x sin)."""
    return torch.addcmul(heads * cosines, heads.roll(heads.shape[-1] // 2, -1), sines).to(heads.dtype)


class ModernBertLayer(PackedLayer):
    attn_norm: Any
    attn: Any
    mlp_norm: Any
    mlp: Any

    def __init__(self, original: Any, config: Any) -> None:
        kind = original.attention_type
        window = config.sliding_window if kind == "sliding_attention" else None
        super().__init__(original, config.hidden_size, config.num_attention_heads, window)
        self._attention_dropout = config.attention_dropout
        self._dropout_widths = [
            width if is_active(dropout) else 0
            for dropout, width in ((self.attn.out_drop, self.width), (self.mlp.drop, config.intermediate_size))
        ]
        # Plain numbers, since DeepSpeed rounds buffers to half precision, and the error grows with the position.
        with torch.device("cpu"):
            rotary = ModernBertRotaryEmbedding(config)
        frequencies = getattr(rotary, f"{kind}_inv_freq").tolist()
        # Negating the first half gives those sines the minus sign of `_rotated`.
        self._frequencies = (*(-frequency for frequency in frequencies), *frequencies)
        self._rotary_scale = getattr(rotary, f"{kind}_attention_scaling")

    def _position_features(self, packed: Packed) -> Sequence[Tensor]:
        return packed.once(_rotary_tables, self._frequencies, self._rotary_scale)

    def _query_key_value(self, hidden: Tensor, features: Sequence[Tensor]) -> Sequence[Tensor]:
        query, key, value = self.attn.Wqkv(self.attn_norm(hidden)).unflatten(1, (3, self._heads, -1)).unbind(1)
        parts = _rotated(query, *features), _rotated(key, *features), value
        # Attention keeps its inputs, and `value` would keep the unrotated parts alive. Compiled, this is one kernel.
        return torch.stack(parts, 1).unbind(1) if torch.compiler.is_compiling() else parts

    def _after_attention(self, attended: Tensor, hidden: Tensor, keys: Sequence[DropoutKeys | None]) -> Tensor:
        hidden = hidden + apply_dropout(self.attn.out_drop, self.attn.Wo(attended), keys[0])
        inner, gate = self.mlp.Wi(self.mlp_norm(hidden)).chunk(2, -1)
        update: Tensor = self.mlp.Wo(apply_dropout(self.mlp.drop, self.mlp.act(inner) * gate, keys[1]))
        return hidden + update
