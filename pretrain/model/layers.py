"""A layer on packed texts: which attention it takes, and how it is checkpointed and compiled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.attention import flash_kernel, flash_problem, portable_attention
from pretrain.model.cpu_kernels.attention import cpu_attention
from pretrain.model.dropout import DropoutKeys, draw_keys
from pretrain.model.packing import Packed


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Only marked sizes vary. Otherwise a process's second model would get its dropout probabilities as inputs.
    # The mix-order fusion guards on the number of tokens, so a small batch would compile a graph that is unchecked.
    return torch.compile(function, dynamic=False, options={"triton.mix_order_reduction": False})


class PackedLayer(nn.Module, ABC):
    """It runs the modules of Hugging Face's own layer, so the weights keep their names.

    A subclass says what comes before attention, and what comes after it.
    """

    # The probability in attention, and the columns of each of the two other dropouts.
    _attention_dropout: float
    _dropout_widths: tuple[int, int]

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
    def _query_key_value(self, hidden: Tensor, features: Sequence[Tensor], for_flash: bool) -> Sequence[Tensor]:
        """Each is [tokens, heads, width]."""

    @abstractmethod
    def _after_attention(self, attended: Tensor, hidden: Tensor, keys: Sequence[DropoutKeys | None]) -> Tensor:
        """The layer's output, from attention's output and the layer's input. Each token is treated by itself."""

    @property
    def variant(self) -> tuple[object, ...]:
        """Equal for the layers of a model that share their kernels and their compiled graph."""
        return self._window, *map(type, self.children())

    def flash_problem(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return flash_problem(device, dtype, self.width // self._heads, self._window is not None)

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
            attended = self._flash_attention(hidden, self._position_features(packed), packed.bounds, packed.longest)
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
        keys = [draw_keys(len(hidden), width, hidden.device) for width in self._dropout_widths]
        for tensor in (hidden, *(row_keys for row_keys, _ in keys)):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if self.flash_problem(hidden.device, hidden.dtype):
            # The portable attention's shapes never repeat, so it stays outside the graph.
            attended = self._portable_attention(hidden, packed)
            torch._dynamo.maybe_mark_dynamic(attended, 0)
            return _compiled(type(self)._after_attention)(self, attended, hidden, keys)
        # The compiler would take a plain number for a constant, so the longest length travels as a tensor's size.
        longest, features = hidden.new_empty(max(2, packed.longest), 0), self._position_features(packed)
        for tensor in (packed.bounds, longest, *features):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _compiled(PackedLayer._whole)(self, hidden, features, packed.bounds, longest, keys)

    def _whole(
        self, hidden: Tensor, features: Sequence[Tensor], bounds: Tensor, longest: Tensor, keys: Sequence[DropoutKeys]
    ) -> Tensor:
        return self._after_attention(self._flash_attention(hidden, features, bounds, longest.shape[0]), hidden, keys)

    def _portable_attention(self, hidden: Tensor, packed: Packed) -> Tensor:
        query, key, value = self._query_key_value(hidden, self._position_features(packed), for_flash=False)
        dropout = self._attention_dropout if self.training else 0.0
        attention = cpu_attention if self.uses_cpu_kernels and dropout and hidden.is_cpu else portable_attention
        return attention(query, key, value, packed, dropout, query.shape[-1] ** -0.5, self._window).flatten(1)

    def _flash_attention(self, hidden: Tensor, features: Sequence[Tensor], bounds: Tensor, longest: int) -> Tensor:
        query, key, value = self._query_key_value(hidden, features, for_flash=True)
        dropout, scale = self._attention_dropout if self.training else 0.0, query.shape[-1] ** -0.5
        return flash_kernel(query, key, value, bounds, longest, dropout, scale, self._window).flatten(1)
