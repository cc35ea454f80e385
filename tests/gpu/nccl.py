"""Simulated NCCL: gloo groups that call themselves NCCL and refuse CPU tensors."""

import torch.distributed as dist

from tests.gpu import counters

# The backend that each group was asked for, by the group's name.
_backends = {}


def _backend_of(group=None):
    return _backends[(group or dist.group.WORLD).group_name]


def check_and_count(operator, args, kwargs, tensors_on_gpu):
    schema, name = operator._schema.arguments, operator.overloadpacket.__name__
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip(given, args, strict=False)) | kwargs
    backend = _backend_of(dist.ProcessGroup.unbox(given["process_group"]))
    if ":" in backend:  # Such as "cpu:gloo,cuda:nccl".
        backend = "nccl" if any(tensors_on_gpu) else "gloo"
    if backend == "nccl" and name != "barrier" and not all(tensors_on_gpu):
        raise RuntimeError(f"No backend type associated with device type cpu ({operator})")
    counters.collectives[counters.Collective(backend, name, not given.get("async_op"))] += 1


def install():
    real_init, real_new_group, real_barrier = dist.init_process_group, dist.new_group, dist.barrier

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        real_init("gloo", *args, **kwargs)
        _backends[dist.group.WORLD.group_name] = backend or "nccl"

    def new_group(*args, backend=None, device_id=None, **kwargs):
        group = real_new_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):  # A rank outside the group gets a placeholder.
            _backends[group.group_name] = backend or _backend_of()
        return group

    dist.init_process_group, dist.new_group, dist.get_backend = init_process_group, new_group, _backend_of
    dist.barrier = lambda *args, device_ids=None, **kwargs: real_barrier(*args, **kwargs)
