"""A guard against ranks whose backward passes yield gradients in different orders.

DeepSpeed fills its buckets as gradients arrive, and would add one parameter's to another's without a word.
"""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from pretrain.engine.cluster.ranks import Ranks
from shards.common.errors import RunFailed


class GradientOrder:
    def __init__(self, parameters: Iterable[nn.Parameter], ranks: Ranks) -> None:
        self._ranks = ranks
        self._arrived: list[int] = []
        for number, parameter in enumerate(parameters) if ranks.size > 1 else ():
            parameter.register_post_accumulate_grad_hook(partial(self._note, number))

    def _note(self, number: int, _: Tensor) -> None:
        self._arrived.append(number)

    def confirm(self) -> None:
        """All ranks call it before an update."""
        digests = self._ranks.gather_numbers([hash(tuple(self._arrived)) % 2**52])
        self._arrived.clear()
        if digests.min() != digests.max():
            message = (
                "This model's backward pass differs between ranks, so ZeRO has mixed up its gradients. "
                "The step was not applied. Use --zero-stage 0 with --precision fp32, or one rank."
            )
            raise RunFailed(message if self._ranks.is_first else "")
