"""Ranks on several hosts: finding the network, waiting for each other, and naming the rank that is lost."""

import os
import signal
import time

import psutil
import pytest
import torch

from polyenc.cli import main
from pretrain.engine.cluster import heartbeat, ranks, stopping
from pretrain.engine.cluster.placement import find_placement
from pretrain.engine.cluster.ranks import Ranks
from tests.pretrain.hosts import two_hosts
from tests.pretrain.runs import logged, wait_until
from tests.processes import TIME_LIMIT, wait_for_all

pytestmark = pytest.mark.slow
SECONDS = 5  # The timeout, where a test waits for it.


@pytest.fixture
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def _polyenc(*argv):
    raise SystemExit(main([str(word) for word in argv]))


def says(child, text):
    wait_until(lambda: text in child.read("err"), [child])


def assert_gave_up(children, waiting_for):
    for rank in wait_for_all(children):
        assert rank.code == 1 and f"gave up waiting for {waiting_for}" in rank.err, rank.err
        assert "Traceback" not in rank.err, rank.err


def test_training_starts_where_each_host_name_resolves_to_loopback(hosts, tmp_path, command, reference):
    ended = wait_for_all(hosts.start(_polyenc, *command(tmp_path, 3, loader_workers=1)))
    assert [rank.code for rank in ended] == [0, 0, 0], ended
    assert logged(tmp_path) == pytest.approx([step.loss for step in reference(3)], rel=1e-4)


def _networks_in_use():
    for _ in range(2):  # A process may join again.
        with Ranks.join(find_placement(), 2) as joined:
            assert joined.gather(joined.on_this_host) == [2, 2, 1]
    sockets = psutil.Process().net_connections("tcp")
    return {entry.laddr.ip for entry in sockets if entry.status == "LISTEN" and entry.laddr.port != 29500}


@pytest.mark.parametrize(
    ("env", "interface"),
    [({}, "main0"), ({"MASTER_ADDR": "10.71.0.1"}, "other0"), ({"GLOO_SOCKET_IFNAME": "other0"}, "other0")],
)
def test_gloo_takes_the_route_to_the_first_host_unless_the_user_has_chosen(env, interface, hosts):
    ended = wait_for_all(hosts.start(_networks_in_use, env=env))
    assert [rank.value for rank in ended] == [{hosts.address(name, interface)} for name in ("alpha", "alpha", "beta")]


@pytest.mark.parametrize(
    ("present", "message"),
    [(0, "Rank 0 on alpha: waiting for ranks 1-2 of 3 to join"), (2, "Rank 2 on beta: waiting for rank 0 to answer")],
)
def test_each_command_names_missing_ranks_and_obeys_signals(present, message, hosts, tmp_path, command):
    cases = [
        (command(tmp_path, 3), signal.SIGINT),
        (["finetune", "--train", "t.jsonl", "--init", "encoder", "--out", tmp_path], signal.SIGTERM),
        (["evaluate", tmp_path], signal.SIGTERM),
        (["doctor", tmp_path], signal.SIGINT),
    ]
    children = [
        hosts.start(_polyenc, *words, only=[present], env={"MASTER_PORT": str(29500 + index)})[0]
        for index, (words, _) in enumerate(cases)
    ]
    for child, (_, number) in zip(children, cases, strict=True):
        says(child, message)
        os.kill(child.pid, number)
    for rank in wait_for_all(children):
        assert rank.code == 75 and "Traceback" not in rank.err, rank.err
    assert not list(tmp_path.iterdir())


def test_a_late_rank_is_awaited_and_one_that_never_comes_ends_the_job(hosts, tmp_path, command):
    words = command(tmp_path, 1, timeout_minutes=2 * SECONDS / 60)
    (last,) = hosts.start(_polyenc, *words, only=[2])
    says(last, "waiting for rank 0 to answer at alpha:29500 (Connection refused)")
    assert_gave_up([last, *hosts.start(_polyenc, *words, only=[0])], "rank 1 of 3 to join")


def test_a_port_that_is_taken_is_named(hosts, tmp_path):
    (holder,) = hosts.start(_polyenc, "doctor", tmp_path, only=[0])
    says(holder, "waiting for")
    ended = hosts.start(_polyenc, "doctor", tmp_path, only=[0])[0].wait()
    assert ended.code == 1 and "Rank 0 on alpha cannot listen on port 29500" in ended.err, ended.err


def _in_a_shell_of_srun(*argv):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    _polyenc(*argv)


def test_a_shell_from_srun_is_told_why_nobody_comes(hosts, tmp_path, command):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "1"}
    (shell,) = hosts.start(_in_a_shell_of_srun, *command(tmp_path, 1), only=[0], env=env)
    says(shell, "waiting for rank 1 of 2 to join at alpha:29500. In a shell from `srun --pty`")


def _exchange_for_ever(seconds, first_alone=False, gradients=True):
    stopping.listen()
    heartbeat.SILENT_SECONDS = 3
    with Ranks.join(find_placement(), seconds / 60) as joined:
        print("joined", flush=True)
        if first_alone:
            joined.on_first(lambda: time.sleep(TIME_LIMIT))
        while True:
            if gradients:
                torch.distributed.all_reduce(torch.ones(1))
            joined.gather_numbers([1])
            time.sleep(0.01)


def exchanging(hosts, *args, **options):
    children = hosts.start(_exchange_for_ever, *args, **options)
    wait_until(lambda: all(child.read("out") for child in children), children)
    return children


def test_each_side_of_a_partition_names_the_other(hosts):
    children = exchanging(hosts, SECONDS, on=("alpha", "alpha", "beta", "beta"))
    hosts.unplug()
    assert_gave_up(children[:2], "ranks 2-3 on beta to answer")
    assert_gave_up(children[2:], "rank 0 on alpha to answer")


def test_a_broken_data_network_ends_the_job_though_all_ranks_answer(hosts):
    # Were all ranks inside one exchange of gradients, only the backend's own, later timeout would end the job.
    children = exchanging(hosts, SECONDS, False, False, env={"GLOO_SOCKET_IFNAME": "other0"})
    hosts.unplug("other0")
    assert_gave_up(children, "")
    assert "GLOO_SOCKET_IFNAME" in children[0].read("err")


def _last_data_never_reaches_rank_2():
    with Ranks.join(find_placement(), SECONDS / 60) as joined:
        if joined.rank == 2:
            exchange = torch.distributed.all_reduce
            torch.distributed.all_reduce = lambda *args, **options: (exchange(*args, **options), time.sleep(TIME_LIMIT))
        for _ in range(2):
            joined.gather_numbers([1])


def test_a_rank_that_waits_for_data_is_not_called_stuck_when_the_others_have_gone_on(hosts):
    assert_gave_up(hosts.start(_last_data_never_reaches_rank_2), "data, though all ranks have sent theirs")


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize(("victim", "name"), [(2, "rank 2 on beta"), (0, "rank 0 on alpha")])
def test_a_frozen_or_dead_rank_is_named_even_during_work_on_rank_0(victim, name, number, hosts):
    children = exchanging(hosts, SECONDS, True)
    os.kill(children.pop(victim).pid, number)
    assert_gave_up(children, f"{name} to answer")


def test_a_rank_that_is_blocked_on_a_frozen_one_says_so_and_obeys_sigterm(hosts):
    first, frozen = exchanging(hosts, 1800, on=("alpha", "beta"))
    os.kill(frozen.pid, signal.SIGSTOP)
    says(first, "Rank 0 on alpha: waiting for rank 1 on beta to answer")
    os.kill(first.pid, signal.SIGTERM)
    ended = first.wait()
    assert ended.code == 75 and "SIGTERM ended the wait for rank 1 on beta" in ended.err


def _work_alone():
    ranks._BACKEND_MARGIN *= 0
    with Ranks.join(find_placement(), SECONDS / 60) as joined:
        return joined.on_first(lambda: time.sleep(2 * SECONDS) or "done")


def test_long_work_on_rank_0_outlasts_the_timeout(hosts):
    ended = wait_for_all(hosts.start(_work_alone))
    assert [rank.value for rank in ended] == ["done"] * 3, ended
    assert "Rank 2 on beta: waiting for rank 0 on alpha to finish work that it does alone" in ended[2].err
