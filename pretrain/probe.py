"""What pre-training knows of `--probe`. Task files and ranking are fine-tuning's, so the front door hands it in."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks


class Probe(Protocol):
    """It is made without torch, and sent to every rank."""

    def start(self, model_config: Path, ranks: Ranks) -> Callable[[Any, int], dict[str, float]]:
        """Gives a function from the encoder and the micro-batch's tokens to named metrics. All ranks call both."""
