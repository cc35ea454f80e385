"""A whole copy of a ZeRO-3 model for validation, which each rank can call without the others."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pretrain.model.layers import PackedLayer


class Replica:
    """It lives in host memory. The device gets the embeddings and heads, and one layer at a time."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._module, self._device = copy.deepcopy(module).to(dtype), device
        self._on_host = {tensor: tensor.data for tensor in (*self._module.parameters(), *self._module.buffers())}
        layers = [layer for layer in self._module.modules() if isinstance(layer, PackedLayer)]
        self._outside_layers = self._on_host.keys() - {tensor for layer in layers for tensor in layer.parameters()}
        for layer in layers:
            layer.register_forward_pre_hook(lambda layer, _: self._fetch(layer.parameters()))
            layer.register_forward_hook(lambda layer, *_: self._release(layer.parameters()))

    def _fetch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._on_host[tensor].to(self._device)

    def _release(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._on_host[tensor]

    @contextmanager
    def holding(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[nn.Module]:
        for name, value in weights:
            self._module.get_parameter(name).data.copy_(value)
        self._fetch(self._outside_layers)
        try:
            yield self._module
        finally:
            self._release(self._on_host)
