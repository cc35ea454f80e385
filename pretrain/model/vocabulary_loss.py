"""The step from outputs to a loss over the vocabulary, which is the widest tensor of pre-training."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.model.cpu_kernels.linear import linear

ALIGNMENT = 64
# Logits that are in fp32 at once: what a CPU's cache holds, or enough to keep a GPU busy.
_CHUNK_LOGITS = {"cpu": 2**17, "cuda": 2**26}


class AlignedDecoder(nn.Module):
    """The parameters of Hugging Face's decoder, giving a multiple of 64 logits, as tensor cores need.

    The extra logits are minus infinity, so they change no probability, and the stored model keeps its true size.
    """

    def __init__(self, original: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.uses_cpu_kernels = False
        self.trains_weight = True

    def forward(self, outputs: Tensor) -> Tensor:
        weight: Tensor = self.weight if self.trains_weight else self.weight.detach()
        bias: Tensor = weight.new_zeros(len(weight)) if self.bias is None else self.bias
        if extra := -len(bias) % ALIGNMENT:
            weight = nn.functional.pad(weight, (0, 0, 0, extra))
            bias = nn.functional.pad(bias, (0, extra), value=-math.inf)
        return (linear if self.uses_cpu_kernels else nn.functional.linear)(outputs, weight, bias)


def _chunks(*tensors: Tensor) -> Any:
    logits = tensors[0]
    rows = max(8, _CHUNK_LOGITS[logits.device.type] // logits.shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _guesses(logits: Tensor) -> Tensor:
    # On a CPU, numpy's argmax uses vector instructions and torch's does not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.device.type == "cpu" else logits.argmax(-1)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        losses, guesses = [], []
        for rows, wanted in _chunks(logits.detach(), targets):
            rows = rows.float()
            losses.append(-rows.log_softmax(-1).gather(1, wanted[:, None]))
            guesses.append(_guesses(rows))
        context.save_for_backward(logits, targets)
        context.mark_non_differentiable(each := torch.cat(losses)[:, 0])
        return each.sum(), (torch.cat(guesses) == targets).sum(), each

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        logits, targets = (tensor.detach() for tensor in context.saved_tensors)
        for rows, wanted in _chunks(logits, targets):
            errors = rows.softmax(-1, dtype=torch.float32)
            errors.scatter_(1, wanted[:, None], errors.gather(1, wanted[:, None]) - 1)
            torch.mul(errors, gradients[0], out=rows)
        return logits, None


def summed_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cross-entropy in fp32 and right answers, as sums for the global batch's count to divide; and each target's loss.

    It works through a few rows at a time, and the backward pass overwrites `logits` with their gradient.
    """
    loss, right, each = _CrossEntropy.apply(logits, targets)  # type: ignore[no-untyped-call]
    return loss, right, each
