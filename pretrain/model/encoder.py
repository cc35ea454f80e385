"""Running transformers' own encoders on packed texts."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from polyenc_core.errors import UserError, first_line
from pretrain.model.cpu_linear import use_quick_linear
from pretrain.model.dropout import use_quick_dropout
from pretrain.model.layers import PackedLayer, bert_parts, distilbert_parts
from pretrain.model.packing import Packed

# Each is tested against its padded self. Any other architecture runs padded.
PACKABLE = ("bert", "roberta", "xlm-roberta", "distilbert")
_HIDDEN_DROPOUTS = ("hidden_dropout_prob", "dropout", "embedding_dropout", "mlp_dropout")
_ATTENTION_DROPOUTS = ("attention_probs_dropout_prob", "attention_dropout")


def set_dropout(config: Any, hidden: float, attention: float) -> None:
    for names, probability in ((_HIDDEN_DROPOUTS, hidden), (_ATTENTION_DROPOUTS, attention)):
        for name in names:
            if hasattr(config, name):
                setattr(config, name, probability)


def load_pretrained(model_class: Any, folder: Path, **options: Any) -> tuple[Any, set[str]]:
    """A model in fp32 from safetensors, without remote code; and the weights that the folder lacked."""
    try:
        model, report = model_class.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # By default a CUDA model would fetch kernels from the Hub, and run them.
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # transformers, safetensors and json each have their own kinds.
        raise UserError(
            f"Cannot load the model in {folder}: {first_line(error)} It needs a whole config.json and "
            "model.safetensors."
        ) from None
    return model, set(report["missing_keys"])


def _layers(model: Any) -> Any:
    return (model.transformer if model.config.model_type == "distilbert" else model.encoder).layer


def use_own_kernels(model: Any) -> None:
    """`model` is an encoder, or one with heads on top."""
    use_quick_linear(model)
    if model.config.model_type in PACKABLE:
        layers = _layers(model.base_model)
        parts = distilbert_parts if model.config.model_type == "distilbert" else bert_parts
        for number, layer in enumerate(layers):
            layers[number] = PackedLayer(layer, parts, model.config.num_attention_heads)


def tune_for_training(model: Any, activation_checkpointing: bool) -> None:
    """Call it after `use_own_kernels`."""
    use_quick_dropout(model)
    if model.config.model_type in PACKABLE:
        for layer in _layers(model.base_model):
            layer.checkpoints_activations = activation_checkpointing
    elif activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{model.config.model_type} has no activation checkpointing. Turn that key off.")
        model.activation_checkpointing_enable({"use_reentrant": False})


def encode(model: Any, packed: Packed, places: Tensor | None = None) -> Tensor:
    """The last layer's outputs, [tokens, width]; or only those at `places`, which spares most of that layer."""
    config = model.config
    has_segments = getattr(config, "type_vocab_size", 0) > 1
    if config.model_type not in PACKABLE:
        outputs = _encode_padded(model, packed, has_segments)
        return outputs if places is None else outputs.index_select(0, places)
    inputs = {"input_ids": packed.tokens[None], "position_ids": packed.positions[None]}
    if "roberta" in config.model_type:
        inputs["position_ids"] = inputs["position_ids"] + config.pad_token_id + 1
    if config.model_type != "distilbert":
        inputs["token_type_ids"] = (packed.segments if has_segments else torch.zeros_like(packed.segments))[None]
    hidden = model.embeddings(**inputs).squeeze(0)
    *layers, last = _layers(model)
    for layer in layers:
        hidden = layer(hidden, packed)
    return torch.as_tensor(last(hidden, packed, places))


def _encode_padded(model: Any, packed: Packed, has_segments: bool) -> Tensor:
    lengths = [length for texts, length in packed.runs for _ in range(texts)]

    def padded(row: Tensor, value: int = 0) -> Tensor:
        return nn.utils.rnn.pad_sequence(list(row.split(lengths)), batch_first=True, padding_value=value)

    mask = padded(torch.ones_like(packed.tokens))
    segments = {"token_type_ids": padded(packed.segments)} if has_segments else {}
    output = model(input_ids=padded(packed.tokens, model.config.pad_token_id or 0), attention_mask=mask, **segments)
    return torch.as_tensor(output.last_hidden_state)[mask.bool()]


def training_flops(config: Any, packed_lengths: Any, outputs: int | None = None) -> float:
    """Forward and backward through the layers' matrix products, for texts of these lengths.

    `outputs` counts the `places` of `encode`, for a model like BERT.
    """
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", 4 * width)
    per_layer = packed_lengths.sum() * (4 * width * width + 2 * width * inner) + 2 * width * (packed_lengths**2).sum()
    spared = 0 if outputs is None else (packed_lengths.sum() - outputs) * (width * width + 2 * width * inner)
    return 6.0 * float(config.num_hidden_layers * per_layer - spared)
