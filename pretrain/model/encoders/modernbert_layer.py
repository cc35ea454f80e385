"""ModernBERT's layer: rotary positions, a sliding window or none, a gated feed-forward block, and norms before both."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.modernbert.modeling_modernbert import ModernBertRotaryEmbedding

from pretrain.model.dropout import DropoutKeys, apply_dropout
from pretrain.model.layers import PackedLayer
from pretrain.model.packing import Packed, to_device


@cache
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return to_device(np.array(frequencies, np.float32), device)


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
        self._dropout_widths = (self.width, config.intermediate_size)
        # Plain numbers, since DeepSpeed rounds buffers to half precision, and the error grows with the position.
        with torch.device("cpu"):
            rotary = ModernBertRotaryEmbedding(config)
        frequencies = getattr(rotary, f"{kind}_inv_freq").tolist()
        # Negating the first half gives those sines the minus sign of `_rotated`.
        self._frequencies = (*(-frequency for frequency in frequencies), *frequencies)
        self._rotary_scale = getattr(rotary, f"{kind}_attention_scaling")

    def _position_features(self, packed: Packed) -> Sequence[Tensor]:
        angles = packed.positions[:, None, None] * _on_device(self._frequencies, packed.positions.device)
        features = angles.cos(), angles.sin()
        return features if self._rotary_scale == 1 else [self._rotary_scale * feature for feature in features]

    def _query_key_value(self, hidden: Tensor, features: Sequence[Tensor], for_flash: bool) -> Sequence[Tensor]:
        query, key, value = self.attn.Wqkv(self.attn_norm(hidden)).unflatten(1, (3, self._heads, -1)).unbind(1)
        return _rotated(query, *features), _rotated(key, *features), value

    def _after_attention(self, attended: Tensor, hidden: Tensor, keys: Sequence[DropoutKeys | None]) -> Tensor:
        hidden = hidden + apply_dropout(self.attn.out_drop, self.attn.Wo(attended), keys[0])
        inner, gate = self.mlp.Wi(self.mlp_norm(hidden)).chunk(2, -1)
        update: Tensor = self.mlp.Wo(apply_dropout(self.mlp.drop, self.mlp.act(inner) * gate, keys[1]))
        return hidden + update
