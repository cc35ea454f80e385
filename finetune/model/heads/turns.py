"""The turn encoder: a bi-encoder that reads each of the last turns alone, and gives the latest their due.

    y_ctxt = sum_i w_i red(T(turn_i)), with turn 1 the last

So no text is longer than a sentence encoder knows, and untrained it ranks a single turn just as that encoder does.
Training uses `prior_weights`, and the run then fits the weights on its held-out rows.
"""

from dataclasses import replace

from finetune.model.heads import bi
from polyenc_core.settings import Settings, setting


class TurnKeys(Settings):
    heading = "the turn encoder"

    turns: int | None = setting(None, "How many of the last turns are encoded, each alone.", ge=1, le=16)


def prior_weights(turns: int) -> tuple[float, ...]:
    """
    >>> prior_weights(4)
    (1.0, 0.25, 0.167, 0.125)
    """
    return (1.0, *(round(0.5 / number, 3) for number in range(2, turns + 1)))


HEAD = replace(
    bi.HEAD,
    keys=(*bi.HEAD.keys, TurnKeys),
    defaults={"shared_tower": True},
    describe=lambda _: "turn encoder",
)
