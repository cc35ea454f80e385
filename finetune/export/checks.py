"""What the exporters share. Each compares its result with the model, since it can be wrong without an error."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from polyenc_core.errors import UserError

SAMPLES = [
    "I",
    "Yes, please",
    "You can track the delivery in the app.",
    "Trains to the coast leave every hour from platform 4.",
    "My new card has not arrived, and it is now two weeks since I ordered it. What can I do?",
]
# Rounding in fp32 gives about 1e-6.
TOLERANCE = 1e-3


def check_same(found: Tensor, expected: Tensor, library: str) -> None:
    """By the largest difference, as a fraction of the largest expected value, or of 1."""
    difference = (found - expected).abs().max().nan_to_num(torch.inf) if found.shape == expected.shape else torch.inf
    if not (error := float(difference / expected.abs().max().clamp(min=1))) <= TOLERANCE:
        raise UserError(
            f"In {library}, this model would give other results (by {error:.1%} on sample texts), so nothing was "
            "written. Rank with the model itself, or choose another --to."
        )


def unpacked(tower: Any) -> Any:
    """Hugging Face's model, with the same weights."""
    plain = AutoModel.from_config(copy.deepcopy(tower.config), attn_implementation="eager")
    plain.load_state_dict(tower.state_dict(), assign=True)
    return plain.eval().requires_grad_(False)
