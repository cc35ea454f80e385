"""A layer on packed texts: which attention it takes, its dropout, and how it is checkpointed and compiled."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polyenc_core.errors import first_line
from pretrain.model.attention import AttentionChoice, choose_attention, flash_kernel
from pretrain.model.cpu_kernels.attention import cpu_attention
from pretrain.model.packing import Packed

# For dropout in compiled code: a random int32 for each row, and one for each column.
DropoutKeys = tuple[Tensor, Tensor]
# The compiler tunes its kernels for the first sizes that it sees, so they must be like those of training.
_CHECKED_TOKENS = {"cuda": 32_768, "cpu": 1024}
_LENGTHS = (2, 7, 33, 70, 144)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Tensor]:
    # Only marked sizes vary. Otherwise a process's second model would get its dropout probabilities as inputs.
    # The mix-order fusion guards on the number of tokens, so a small batch would compile a graph that is unchecked.
    return torch.compile(function, dynamic=False, options={"triton.mix_order_reduction": False})


def _vary_in_length(*tensors: Tensor) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def draw_keys(rows: int, columns: int, device: torch.device) -> DropoutKeys:
    def draw(count: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, device=device)

    return draw(rows), draw(columns)


def is_active(module: nn.Module | None) -> TypeGuard[nn.Dropout]:
    """A layer that lacks a dropout has None or an identity in its place."""
    return isinstance(module, nn.Dropout) and module.p > 0


def apply_dropout(module: nn.Module | None, values: Tensor, keys: DropoutKeys | None) -> Tensor:
    """Compiled code gives `keys`."""
    if not is_active(module):
        return values
    return keyed_dropout(values, module.p, *keys) if keys else module(values)


def keyed_dropout(values: Tensor, probability: float, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """Dropout by a hash of each element's two keys: MurmurHash3's finalizer, less its last step for the low bits.

    The compiler's generator differs from torch's, so its graphs could be neither checked nor safely replayed.
    """
    bits = row_keys[:, None] + column_keys
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        # The mask makes the shift unsigned, and the factor is written as a signed int32.
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * (factor - 2**32)
    return values * (bits >= int(probability * 2**32) - 2**31) * (1 / (1 - probability))


class PackedLayer(nn.Module, ABC):
    """It runs the modules of Hugging Face's layer, so the weights keep their names.

    A subclass says what comes before attention, and what comes after it.
    """

    # The probability in attention, and the columns of each of the two other dropouts: 0 if it is off.
    _attention_dropout: float
    _dropout_widths: Sequence[int]

    def __init__(self, original: nn.Module, width: int, heads: int, window: int | None = None) -> None:
        """With a `window`, a token attends to that many tokens on each side."""
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.training = original.training
        self.width, self._heads, self._window = width, heads, window
        self.checkpoints_activations = False
        self.is_compiled = False
        self.uses_cpu_kernels = False

    def _position_features(self, packed: Packed) -> Sequence[Tensor]:
        """What `_query_key_value` needs to know of each token's position, as tensors of [tokens, ...]."""
        return ()

    @abstractmethod
    def _query_key_value(self, hidden: Tensor, features: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each is [tokens, heads, width]."""

    @abstractmethod
    def _after_attention(self, attended: Tensor, hidden: Tensor, keys: Sequence[DropoutKeys | None]) -> Tensor:
        """The layer's output, from attention's output and the layer's input. Each token is treated by itself."""

    @property
    def variant(self) -> tuple[object, ...]:
        """Equal for the layers of a model that share their kernels and their compiled graph."""
        return self._window, *map(type, self.children())

    def choose_attention(self, device: torch.device, dtype: torch.dtype) -> AttentionChoice:
        return choose_attention(device, dtype, self.width // self._heads, self._window is not None)

    def forward(self, hidden: Tensor, packed: Packed, positions: Tensor | None = None) -> Tensor:
        """[tokens, width] to the same, or to the outputs at `positions` alone."""
        run = self._run_compiled if self.is_compiled and self.training and positions is None else self._run
        arguments = (hidden, packed) if positions is None else (hidden, packed, positions)
        if self.checkpoints_activations and self.training and torch.is_grad_enabled():
            # The kernel's check runs only once, so inside a checkpoint its tensors would be missing from the replay.
            self.choose_attention(hidden.device, hidden.dtype)
            # The reentrant kind makes ZeRO reduce a gradient twice.
            return torch.as_tensor(checkpoint(run, *arguments, use_reentrant=False))
        return run(*arguments)

    def _run(self, hidden: Tensor, packed: Packed, positions: Tensor | None = None) -> Tensor:
        attended = self._attend(self._query_key_value(hidden, self._position_features(packed)), packed)
        if positions is not None:
            attended, hidden = attended.index_select(0, positions), hidden.index_select(0, positions)
        return self._after_attention(attended, hidden, (None, None))

    def _run_compiled(self, hidden: Tensor, packed: Packed) -> Tensor:
        """Only sizes that are marked as dynamic depend on the batch, so one graph serves all batches."""
        if not (hidden.requires_grad and torch.is_grad_enabled()):
            # Frozen embeddings, and the first pass of gradient caching, would each compile a graph of their own.
            with torch.enable_grad():
                output = self._run_compiled(hidden.detach().requires_grad_(), packed)
            return output if torch.is_grad_enabled() else output.detach()
        keys = [draw_keys(len(hidden), width, hidden.device) if width else None for width in self._dropout_widths]
        features = self._position_features(packed)
        _vary_in_length(hidden, *features, *(row_keys for row_keys, _ in filter(None, keys)))
        if self.choose_attention(hidden.device, hidden.dtype).why_not_flash:
            # The other kinds cannot be traced, so they run between two graphs.
            attended = self._attend(_compiled(type(self)._query_key_value)(self, hidden, features), packed)
            _vary_in_length(attended)
            return _compiled(type(self)._after_attention)(self, attended, hidden, keys)
        # The compiler would take a plain number for a constant, so the longest length travels as a tensor's size.
        longest = hidden.new_empty(max(2, packed.longest), 0)
        _vary_in_length(packed.bounds, longest)
        return _compiled(PackedLayer._with_flash)(self, hidden, features, packed.bounds, longest, keys)

    def _with_flash(
        self, hidden: Tensor, features: Sequence[Tensor], bounds: Tensor, longest: Tensor,
        keys: Sequence[DropoutKeys | None],
    ) -> Tensor:  # fmt: skip
        query, key, value = self._query_key_value(hidden, features)
        options = self._attention_dropout, query.shape[-1] ** -0.5, self._window
        attended = flash_kernel(query, key, value, bounds, longest.shape[0], *options)
        return self._after_attention(attended.flatten(1), hidden, keys)

    def _attend(self, query_key_value: Iterable[Tensor], packed: Packed) -> Tensor:
        (query, key, value), dropout = query_key_value, self._attention_dropout if self.training else 0.0
        attention = self.choose_attention(query.device, query.dtype).attention
        if self.uses_cpu_kernels and dropout and query.is_cpu:
            attention = cpu_attention
        return attention(query, key, value, packed, dropout, query.shape[-1] ** -0.5, self._window).flatten(1)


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
