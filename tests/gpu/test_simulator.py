"""The simulated GPU catches what it claims to. Each check runs in a process of its own, which has one installed."""

import copy
import os
import subprocess

import pytest
import torch
import torch.distributed as dist

from tests.gpu import counters, stand_in
from tests.gpu.counters import Collective
from tests.gpu.launches import simulated_only
from tests.processes import on_ranks

pytestmark = simulated_only


def results_and_gradients_stay_on_the_gpu():
    layer = torch.nn.Linear(4, 4).to("cuda")
    source = torch.ones(3, 4, requires_grad=True)
    used, _unused = layer(source.cuda()).split(2)  # Autograd makes zeros for the unused part.
    padded = torch.nn.utils.rnn.pad_sequence([used, used[:1]])
    padded.sum().backward()
    made = [padded, padded.data[0], padded.new_tensor([1]), layer.weight.grad, copy.deepcopy(layer).bias]
    assert {tensor.device for tensor in made} == {torch.device("cuda", 0)}
    assert padded.cpu().is_cpu and torch.zeros_like(padded, device="cpu").is_cpu and source.grad.is_cpu


def mixed_devices_are_refused():
    gpu, cpu = torch.ones(2, device="cuda"), torch.ones(2)
    for mixed in (
        lambda: gpu + cpu,
        lambda: torch.cat([cpu, gpu]),
        lambda: cpu[gpu.long()],
        lambda: torch.tensor(0.0).add_(gpu[0]),
        lambda: torch._foreach_add_([gpu], [cpu]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    assert (gpu * cpu[0])[cpu.long()].tolist() == [1, 1]  # CUDA allows these two.
    with pytest.raises(TypeError, match="numpy"):
        gpu[:1].numpy()
    with pytest.raises(RuntimeError, match="cannot pin"):
        gpu.pin_memory()


def syncs_are_counted():
    gpu = torch.ones(2, device="cuda")
    counters.reset()
    torch.ones(2).exp().pin_memory().to("cuda", non_blocking=True)
    (gpu + gpu).view(1, 2).detach()
    assert not counters.syncs
    float(gpu[0]), bool(gpu[0]), gpu.tolist(), gpu.cpu(), gpu[gpu > 0], gpu.nonzero(), torch.ones(2).cuda()
    assert counters.syncs.total() == 7 and all("gpu/test_simulator.py" in line for line in counters.syncs)


def nccl_takes_only_gpu_tensors():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    hosts = dist.new_group(backend="gloo")
    counters.reset()
    for group in (None, dist.new_group()):
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(2), group=group)
    dist.all_reduce(torch.ones(2, device="cuda"))
    dist.all_reduce(torch.ones(2), group=hosts)
    dist.all_reduce(torch.ones(2), group=hosts, async_op=True).wait()
    assert counters.collectives == {
        Collective(backend, "allreduce_", blocking): 1
        for backend, blocking in (("nccl", True), ("gloo", True), ("gloo", False))
    }


def flash_attention_checks_its_arguments():
    def attend(dtype=torch.float16, longest=3, device="cuda"):
        rows = torch.ones(4, 1, 8, dtype=dtype, device=device)
        bounds = torch.tensor([0, 1, 4], dtype=torch.int32, device=device)
        torch.ops.aten._flash_attention_forward(rows, rows, rows, bounds, bounds, longest, longest, 0.0, False, False)

    attend()
    for wrong, message in (({"dtype": torch.float32}, "fp16"), ({"longest": 2}, "longest"), ({"device": "cpu"}, "CPU")):
        with pytest.raises(RuntimeError, match=message):
            attend(**wrong)


@pytest.mark.parametrize(
    "check",
    [
        results_and_gradients_stay_on_the_gpu,
        mixed_devices_are_refused,
        syncs_are_counted,
        nccl_takes_only_gpu_tensors,
        flash_attention_checks_its_arguments,
    ],
)
def test_simulator(check):
    on_ranks(1, check, gpu=True)


@pytest.mark.slow
def test_the_stand_in_interpreter_shows_the_visible_gpus(tmp_path):
    code = "from pretrain.engine.cluster.placement import count_gpus; print(count_gpus())"
    for visible, count in (("", 0), ("4,5,6", 3)):
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": visible}
        shown = subprocess.check_output([*stand_in.python("simulated"), "-c", code], env=env, cwd=tmp_path, timeout=120)
        assert int(shown) == count
