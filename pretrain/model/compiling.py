"""The start-up check of compiled layers."""

import copy

import numpy as np
import torch
from torch import Tensor

from polyenc_core.errors import first_line
from pretrain.model.layers import PackedLayer
from pretrain.model.packing import Packed

# The compiler tunes its kernels for the first sizes that it sees, so they must be like those of training.
_CHECKED_TOKENS = {"cuda": 32_768, "cpu": 1024}
_LENGTHS = (2, 7, 33, 70, 144)


def compile_problem(layer: PackedLayer, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compile this layer's graph. Returns why it cannot stand in for the uncompiled layer, if it cannot."""
    layer = copy.deepcopy(layer).to(device, dtype).train()
    layer.is_compiled, layer.checkpoints_activations = True, False
    lengths = np.repeat(_LENGTHS, _CHECKED_TOKENS[device.type] // sum(_LENGTHS))
    packed = Packed.of(np.zeros(lengths.sum()), np.zeros(lengths.sum()), lengths, device)

    def run(stance: str) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the gradients of the input and of the weights, under the same dropout each time."""
        torch.manual_seed(0)
        hidden, direction = (torch.randn(len(packed.tokens), layer.width, device=device).to(dtype) for _ in range(2))
        with torch.compiler.set_stance(stance):
            output = layer(hidden.requires_grad_(), packed)
        by_input, *by_weights = torch.autograd.grad(output, [hidden, *layer.parameters()], direction / 16)
        return output.detach(), by_input, torch.cat([gradient.flatten() for gradient in by_weights])

    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for compiled, expected in zip(run("default"), run("force_eager"), strict=True):
                if not (compiled.float() - expected).norm() <= 0.03 * expected.float().norm():
                    return "their output or gradient differs"
    except Exception as error:  # The compiler needs Triton, a C compiler and a cache, and each fails in its own way.
        return first_line(error)[:200]
    return None
