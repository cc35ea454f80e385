"""Simulated `torch.cuda`. Streams do nothing, events read the host's clock, and memory is never used up."""

import contextlib
import os
import time
from types import SimpleNamespace

import torch

from tests.gpu import counters
from tests.gpu.device import state

# A test may lower `major` to get an older GPU.
CARD = SimpleNamespace(name="Simulated H100", major=9, minor=0, total_memory=80 * 2**30)


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def synchronize(self):
        counters.count_sync("Stream.synchronize")


class Event:
    def __init__(self, *args, **kwargs):
        self._time = 0.0

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        counters.count_sync("Event.synchronize")

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def _returning(value):
    """A new function each time, since torch's compiler tells torch's functions apart by identity."""
    return lambda *args, **kwargs: value


def install(gpus):
    def device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return gpus if visible is None else sum(name.isdigit() or "GPU-" in name for name in visible.split(","))

    def initialize():
        if not device_count():
            raise RuntimeError("No CUDA GPUs are available")

    def set_device(device):
        initialize()
        index = device if isinstance(device, int) else torch.device(device).index
        if index >= device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        state.index = index

    def get_device_properties(device=None):
        return SimpleNamespace(**vars(CARD), uuid=f"{os.environ.get('SLURMD_NODENAME')}-{state.index}")

    stream = Stream()
    constants = {
        "get_device_name": CARD.name, "get_arch_list": [], "is_current_stream_capturing": False,
        "current_stream": stream, "default_stream": stream, "stream": contextlib.nullcontext(),
        "mem_get_info": (CARD.total_memory - 2**30, CARD.total_memory), "memory_stats": {},
        "memory_allocated": 0, "max_memory_allocated": 0, "memory_reserved": 0, "max_memory_reserved": 0,
        "empty_cache": None, "reset_peak_memory_stats": None, "manual_seed_all": None, "set_rng_state": None,
    }  # fmt: skip
    vars(torch.cuda).update(
        {name: _returning(value) for name, value in constants.items()},
        Stream=Stream,
        Event=Event,
        _lazy_init=initialize,
        device_count=device_count,
        is_available=lambda: device_count() > 0,
        set_device=set_device,
        get_device_properties=get_device_properties,
        current_device=lambda: state.index,
        get_device_capability=lambda device=None: (CARD.major, CARD.minor),
        is_bf16_supported=lambda including_emulation=True: including_emulation or CARD.major >= 8,
        get_rng_state=lambda device=None: torch.get_rng_state(),  # The CPU's generator serves both devices.
        synchronize=lambda device=None: counters.count_sync("synchronize"),
    )
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = _returning(None), _returning(None)
    torch._C._accelerator_getAccelerator = _returning(None)  # A CUDA build's optimizers would ask the driver.
    torch.cuda.nccl.version = _returning((2, 28, 9))
    torch.UntypedStorage.is_pinned = _returning(True)
