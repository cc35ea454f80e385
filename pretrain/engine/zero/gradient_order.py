"""A guard against ranks whose backward passes yield gradients in different orders.

DeepSpeed fills its buckets as gradients arrive, and would add one parameter's to another's without a word.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor, nn

from polyenc_core.errors import RunFailed


class GradientOrder:
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._arrived: list[int] = []
        for number, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._note, number))

    def _note(self, number: int, _: Tensor) -> None:
        self._arrived.append(number)

    def take_digest(self) -> int:
        """Of the order since the last call. A float64 holds it exactly."""
        digest = hash(tuple(self._arrived)) % 2**52
        self._arrived.clear()
        return digest


def confirm_one_order(digests: Sequence[float], speaks: bool) -> None:
    """Call it with every rank's digest, before a step is logged or saved."""
    if len(set(digests)) > 1:
        message = (
            "This model's backward pass differs between ranks, so ZeRO has mixed up its gradients. "
            "Nothing of that step is saved. Use --zero-stage 0 with --precision fp32, or one rank."
        )
        raise RunFailed(message if speaks else "")
