"""Measuring a device without making the host wait for it."""

import time
from functools import cache

import torch

from pretrain.model.cpu_kernels.linear import linear

# Dense half-precision FLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "V100": 125e12,
}
_PRODUCT_SECONDS = 0.002


class Stopwatch:
    """Adds up the time of its blocks, on the device."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._events: list[torch.cuda.Event] = []

    def _mark(self, sign: int) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._seconds += sign * time.perf_counter()

    def __enter__(self) -> None:
        self._mark(-1)

    def __exit__(self, *_: object) -> None:
        self._mark(+1)

    def take(self) -> float:
        """The seconds since the last call."""
        if self._events:
            self._events[-1].synchronize()
        spans = zip(self._events[::2], self._events[1::2], strict=True)
        seconds = self._seconds + sum(start.elapsed_time(end) for start, end in spans) / 1000
        self._seconds, self._events = 0.0, []
        return float(seconds)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype, cpu_kernels: bool = True) -> float:
    """What MFU is a fraction of: the data sheet's value where it is known, or else a measured matrix product's."""
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        if known := next((flops for model, flops in _PEAK_FLOPS.items() if model in name), None):
            return known
    product = linear if cpu_kernels else torch.nn.functional.linear

    def seconds(matrix: torch.Tensor) -> float:
        with (watch := Stopwatch(device)):
            product(matrix, matrix, None)
        return watch.take()

    # A small product understates a fast device, and a large one takes minutes where half precision is emulated.
    rate, size = 0.0, 8192 if device.type == "cuda" else 128
    while True:
        matrix = torch.ones(size, size, device=device, dtype=dtype)
        quickest = min(seconds(matrix) for _ in range(5))
        rate, size = max(rate, 2 * size**3 / quickest), 2 * size
        if quickest > _PRODUCT_SECONDS or size > 8192:
            return rate
