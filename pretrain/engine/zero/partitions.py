"""Whole matrices for an optimizer that needs them, from the flat partitions that ZeRO gives it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Partition:
    """A rank's equal part of some matrices.

    At stages 1 and 2 they lie end to end over all ranks, so a partition may start or end inside one. At stage 3 they
    are `interleaved`: each is padded and split by itself, and an offset counts within a partition.
    """

    offsets: list[int]
    shapes: list[torch.Size]
    interleaved: bool
    device: torch.device  # Of the collective. An offloaded partition is on the host.
    dtype: torch.dtype

    def transformed(self, values: Tensor, change: Callable[[list[Tensor]], None]) -> Tensor:
        """This partition of `values`, once `change` has rewritten the matrices that it touches. All ranks call it."""
        size, rank, ranks = len(values), torch.distributed.get_rank(), torch.distributed.get_world_size()
        whole = local = values.to(self.device, self.dtype)
        if ranks > 1:
            torch.distributed.all_gather_into_tensor(whole := local.new_empty(ranks * size), local)
        places = list(zip(self.offsets, self.shapes, strict=True))
        if self.interleaved:
            padded = [whole.view(ranks, size)[:, at : at - (-shape.numel() // ranks)].flatten() for at, shape in places]
            change([flat[: shape.numel()].view(shape) for flat, shape in zip(padded, self.shapes, strict=True)])
            return torch.cat([flat.view(ranks, -1)[rank] for flat in padded]).to(values)
        start = rank * size
        touched = [(at, shape) for at, shape in places if start - shape.numel() < at < start + size]
        change([whole[at : at + shape.numel()].view(shape) for at, shape in touched])
        return whole[start : start + size].to(values)
