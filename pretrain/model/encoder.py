"""Running transformers' encoders on packed texts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError
from pretrain.model.cpu_kernels import limit_onednn_cache
from pretrain.model.cpu_kernels.dropout import QuickDropout
from pretrain.model.cpu_kernels.linear import QuickLinear, onednn_is_quicker
from pretrain.model.encoders import encoder_for
from pretrain.model.encoders.family import Encoder
from pretrain.model.layers import PackedLayer
from pretrain.model.packing import Packed
from pretrain.model.vocabulary_loss import AlignedDecoder

# cuDNN's attention, an H100's first choice, makes a new plan for each shape, and our shapes hardly repeat.
_UNPLANNED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _encoder(config: Any) -> Encoder:
    return encoder_for({**vars(config), "model_type": config.model_type})  # `to_dict` is too slow for every pass.


def runs_padded(config: Any) -> bool:
    return _encoder(config).packing is None


def set_dropout(config: Any, hidden: float, attention: float) -> None:
    encoder = _encoder(config)
    values = dict.fromkeys(encoder.hidden_dropouts, hidden) | dict.fromkeys(encoder.attention_dropouts, attention)
    config.update({key: value for key, value in values.items() if hasattr(config, key)})


def pack_layers(model: Any) -> None:
    """`model` is an encoder, or one with heads on top. One that runs padded stays as it is."""
    if packing := _encoder(model.config).packing:
        layers = packing.layers(model.base_model)
        for number, layer in enumerate(layers):
            if not isinstance(layer, PackedLayer):
                layers[number] = packing.layer(layer, model.config)


def use_cpu_kernels(model: nn.Module) -> None:
    """Call it after `pack_layers`. On another device, each kernel hands over to torch's own."""
    for module in model.modules():
        if isinstance(module, PackedLayer | AlignedDecoder):
            module.uses_cpu_kernels = True
        elif type(module) is nn.Dropout:
            module.__class__ = QuickDropout
        elif type(module) is nn.Linear and onednn_is_quicker():
            module.__class__ = QuickLinear  # Tied weights and hooks stay as they are.


def tune_for_training(model: Any, activation_checkpointing: bool, cpu_kernels: bool) -> None:
    """Call it after `pack_layers`."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # Also for what a backward pass computes again.
    if cpu_kernels:
        limit_onednn_cache()
        use_cpu_kernels(model)
    if packing := _encoder(model.config).packing:
        for layer in packing.layers(model.base_model):
            layer.checkpoints_activations = activation_checkpointing
    elif activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{model.config.model_type} has no activation checkpointing. Turn that key off.")
        model.activation_checkpointing_enable({"use_reentrant": False})


def encode(model: Any, packed: Packed, positions: Tensor | None = None) -> Tensor:
    """The last layer's outputs, [tokens, width]; or only those at `positions`, which spares most of that layer."""
    if not (packing := _encoder(model.config).packing):
        outputs = _encode_padded(model, packed)
        return outputs if positions is None else outputs.index_select(0, positions)
    hidden = packing.embed(model, packed).squeeze(0)
    *layers, last = packing.layers(model)
    for layer in layers:
        hidden = layer(hidden, packed)
    return packing.finish(model, last(hidden, packed, positions))


def _encode_padded(model: Any, packed: Packed) -> Tensor:
    texts, places = len(packed.bounds) - 1, packed.text_of_token * packed.longest + packed.positions

    def padded(row: Tensor, value: int = 0) -> Tensor:
        return row.new_full((texts * packed.longest,), value).index_copy(0, places, row).view(texts, -1)

    inputs = {"token_type_ids": padded(packed.segments)} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
    inputs["input_ids"] = padded(packed.tokens, model.config.pad_token_id or 0)
    with sdpa_kernel(_UNPLANNED_ATTENTION):
        output = model(**inputs, attention_mask=padded(torch.ones_like(packed.tokens)))
    return torch.as_tensor(output.last_hidden_state).flatten(0, 1).index_select(0, places)


def token_flops(config: Any, longest: int) -> float:
    """An estimate, for texts of half the `longest`."""
    return training_flops(config, np.array([length := max(1, longest // 2)])) / length


def training_flops(config: Any, lengths: Ints, outputs: int | None = None) -> float:
    """For texts of these lengths, without any padding. `outputs` counts the `positions` of `encode`."""
    return _encoder(config).flops(config, lengths, int(lengths.sum()) if outputs is None else outputs)
