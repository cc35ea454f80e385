"""A checkpoint's tensors, which fit any layout: fp32, by parameter name, in safetensors."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from polyenc_core.retries import retrying
from pretrain.engine.saving.checkpoints import names_in

WEIGHT = "weight"


def shard_path(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"state-{rank:05d}.safetensors"


class StoredTensors(Mapping[str, Tensor]):
    """The weights, or one of the optimizer's moments, read on demand from whichever rank's shard has them."""

    def __init__(self, checkpoint: Path, part: str = WEIGHT) -> None:
        self._part = part
        names = [name for name in names_in(checkpoint) if fnmatch(name, "state-*.safetensors")]
        files = retrying(lambda: [safe_open(checkpoint / name, "pt") for name in names])
        self._files = {
            key.partition("/")[2]: file for file in files for key in file.offset_keys() if key.startswith(f"{part}/")
        }

    def __getitem__(self, name: str) -> Tensor:
        return torch.as_tensor(self._files[name].get_tensor(f"{self._part}/{name}"))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """By parameter, so that a tied weight needs one entry, and none can be missing."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(weights[name])
