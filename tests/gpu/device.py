"""The simulated device. Its tensors are CPU tensors whose storage carries a tag, so views and `.data` share it.

`PythonView` makes a tagged tensor look like a CUDA tensor to Python. `Operators` sits below autograd, where it
passes the tag on to results, refuses what CUDA refuses, and counts.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu import counters, nccl

# `index`: the current GPU. `paused`: the simulator is doing work of its own. `in_gpu_call`: torch is working on
# a GPU tensor, and takes the device of any tensor that it makes meanwhile from that one.
state = SimpleNamespace(index=0, paused=False, in_gpu_call=False)

# The host needs their result, or its size.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
# Their indices may be on the CPU.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPYING = {"copy_", "_foreach_copy_"}
_FROM_HOST_DATA = {"tensor", "new_tensor", "as_tensor"}


@contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and getattr(value.untyped_storage(), "on_gpu", False)


def _tagged(result):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors_in([result]):
            if not tensor.is_meta:
                tensor.untyped_storage().on_gpu = True
    return result


def _check_devices(operator, name, args, tensors):
    """As on CUDA, a CPU tensor without dimensions may be read beside GPU tensors, but not written or stacked."""
    if name in _COPYING or name == "set_" or (name in _INDEXING and on_gpu(args[0])):
        return
    written = list(_tensors_in(args[:1])) if operator._schema.is_mutable else []
    read = [tensor for tensor in tensors if (tensor.dim() or name == "stack") and not tensor.is_meta]
    if not all(map(on_gpu, written + read)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu ({operator})")


def _count_syncs(name, args):
    if name in _COPYING and not (len(args) > 2 and args[2]):
        for target, source in zip(_tensors_in(args[:1]), _tensors_in(args[1:2]), strict=False):
            if on_gpu(target) != on_gpu(source):
                counters.count_sync("copy")
    elif name in _SYNCING or (
        name in _INDEXING and any(index.dtype == torch.bool or not on_gpu(index) for index in _tensors_in(args[1]))
    ):
        counters.count_sync(name)


def _computed(operator, args, kwargs):
    """Products of halves add up in fp32, as on tensor cores. A CPU's own are many times slower."""
    if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and len({arg.dtype for arg in args}) == 1:
        wide = torch.promote_types(args[0].dtype, torch.float32)
        return operator(*(arg.to(wide) for arg in args), **kwargs).to(args[0].dtype)
    return operator(*args, **kwargs)


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if state.paused:
            return operator(*args, **kwargs)
        with torch._C.DisableTorchFunction(), _setting("paused", True):
            tensors = list(_tensors_in([*args, *kwargs.values()]))
            if operator.namespace == "c10d":
                nccl.check_and_count(operator, args, kwargs, list(map(on_gpu, tensors)))
                return operator(*args, **kwargs)
            if not (any(map(on_gpu, tensors)) if tensors else state.in_gpu_call):
                if name.startswith(("_flash_attention", "_efficient_attention")):
                    raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'CPU' backend.")
                return operator(*args, **kwargs)
            _check_devices(operator, name, args, tensors)
            _count_syncs(name, args)
            result = _computed(operator, args, kwargs)
            counters.operators[name] += 1
            return result if operator._schema.is_mutable or operator.is_view else _tagged(result)


def _is_cuda(device):
    return type(device) is int or str(device).startswith("cuda")


def _moved(tensor, device, dtype=None, non_blocking=False, copy=False):
    if str(device) == "meta":
        with _setting("paused", True):
            return tensor.to("meta", dtype)
    if device is None or _is_cuda(device) == on_gpu(tensor):
        return tensor.to(dtype or tensor.dtype, copy=copy)
    if not non_blocking:
        counters.count_sync("copy")
    return _Transfer.apply(tensor, _is_cuda(device), dtype or tensor.dtype)


class _Transfer(torch.autograd.Function):
    """A copy between the devices, whose gradient travels back."""

    @staticmethod
    def forward(context, tensor, to_gpu, dtype):
        context.source = not to_gpu, tensor.dtype
        with _setting("paused", True):
            result = tensor.to(dtype, copy=True)
        return _tagged(result) if to_gpu else result

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, *context.source), None, None


def _to(tensor, *args, copy=False, memory_format=None, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    return _moved(tensor, "cuda" if args and on_gpu(args[0]) else device, dtype, non_blocking, copy)


def _created(function, name, args, kwargs, device):
    """The result of a function that was told its device."""
    with _setting("paused", True):
        result = function(*args, **{**kwargs, "device": "cpu" if _is_cuda(device) else device})
    if not _is_cuda(device):
        return result
    if name in _FROM_HOST_DATA:
        counters.count_sync("copy")
    return _tagged(result)


class PythonView(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if state.paused or name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs)
        first = next(_tensors_in(args[:1]), None)
        is_gpu = on_gpu(first)
        kwargs.pop("pin_memory", None)
        match name:
            case "__get__" if is_gpu:
                shown = {"device": torch.device("cuda", state.index), "is_cuda": True, "is_cpu": False}
                attribute = getattr(function.__self__, "__name__", "")
                return shown[attribute] if attribute in shown else function(*args)
            case "to":
                return _to(*args, **kwargs)
            case "cpu" | "cuda":
                return _moved(first, name, non_blocking=kwargs.get("non_blocking", False))
            case "as_tensor" if isinstance(args[0], torch.Tensor) and "device" in kwargs:
                return _moved(first, kwargs["device"], kwargs.get("dtype"))
            case "pin_memory":
                if is_gpu:
                    raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
                return first.clone()
            case "numpy" | "__array__" if is_gpu:
                raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first.")
            case "tolist" if is_gpu:
                counters.count_sync("tolist")
            case "type" if is_gpu and len(args) == 1 and not kwargs:
                return function(first).replace("torch.", "torch.cuda.")
            case "dropout" if is_gpu and kwargs.get("training") and kwargs.get("p"):
                return torch.native_dropout(first, kwargs["p"], True)[0]  # CUDA's fused kernel.
            case "__deepcopy__" if is_gpu:
                with _setting("paused", True):
                    return _tagged(function(*args, **kwargs))
            case "new_tensor" if is_gpu:
                kwargs["device"] = kwargs.get("device") or "cuda"
        if kwargs.get("device") is not None:
            return _created(function, name, args, kwargs, kwargs["device"])
        with _setting("in_gpu_call", is_gpu):
            return function(*args, **kwargs)


def _record_stream(tensor, stream):
    if not on_gpu(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


def install():
    """For the calling thread, and for good."""
    run_backward = torch.autograd._engine_run_backward

    def run_backward_in_view(*args, **kwargs):
        """A mode is off during the call that it handles, but hooks and custom backward passes need this one."""
        if torch._C._len_torch_function_stack():
            return run_backward(*args, **kwargs)
        with PythonView():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_backward_in_view
    # Activation checkpointing compares devices in a hook that would see "cpu" in one of its two passes.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: (tensor.shape, tensor.dtype, on_gpu(tensor))
    torch.Tensor.record_stream = _record_stream  # torch's own would refuse a simulated stream.
    PythonView().__enter__()
    Operators().__enter__()
