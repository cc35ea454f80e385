"""An export is compared with its model before it is kept, since an exporter can be wrong without an error."""

import torch
from torch import Tensor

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


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The largest difference, as a fraction of the largest expected value, or of 1."""
    if found.shape != expected.shape:
        return torch.inf
    return float((found - expected).abs().max().nan_to_num(torch.inf) / expected.abs().max().clamp(min=1))


def check_same(found: Tensor, expected: Tensor, library: str) -> None:
    if not (error := relative_error(found, expected)) <= TOLERANCE:
        raise UserError(
            f"In {library}, this model would give other results (by {error:.1%} on sample texts), so nothing was "
            "written. Rank with the model itself, or choose another --to."
        )
