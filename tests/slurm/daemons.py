"""A real Slurm of three nodes on this machine's loopback, with everything that it writes in one folder."""

import os
import random
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from polyenc_core.processes import die_with_parent

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
NODES = ("n1", "n2", "n3")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED")

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
# cred_expire is also how long a requeued job waits.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MessageTimeout=60
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# These two leave room for a loaded machine.
KillWait=120
OverTimeLimit=1
MinJobAge=3600
ReturnToService=1
# Ranks take their port from the job's id, so two copies of this cluster need different ids.
FirstJobId={first_job}
# A node has one seat, so an urgent job that wants it pre-empts exactly the job that holds it.
GresTypes=gpu,seat
NodeName=DEFAULT CPUs=8 RealMemory=4000 Gres=gpu:2,seat:1 Features=fast
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
# Slurm takes a heavier node last.
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} Weight=10
PartitionName=DEFAULT Nodes=n1,n2 MaxTime=INFINITE PriorityTier=1
PartitionName=main Default=YES PreemptMode=OFF
PartitionName=frugal DefMemPerCPU=100 PreemptMode=OFF
PartitionName=three Nodes=n1,n2,n3 PreemptMode=OFF
PartitionName=spare
PartitionName=spare-with-grace GraceTime=120
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""
# Slurm hands these out as it would GPUs. Nothing computes on them.
_DEVICES = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\nName=seat Count=1\n"


def is_installed():
    return all(shutil.which(program, path=SEARCH_PATH) for program in PROGRAMS)


def _free_ports(count):
    """Below the ranks' ports and the ephemeral ones, so that neither takes one before its daemon does."""
    ports = []
    for port in random.SystemRandom().sample(range(10_000, 20_000), 200):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("No free ports")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, **options):
        options = {"env": {**os.environ, **self.env}, "capture_output": True, "text": True, "timeout": 120, **options}
        ended = subprocess.run(list(map(str, command)), check=False, **options)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout.strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[1]

    def state(self, job):
        return self.field(job, "JobState")

    def wait_until(self, condition, seconds=600, pause=0.25):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"Still waiting after {seconds} s:\n{self.run('squeue', '--long')}"
            time.sleep(pause)
        return result

    def end_of(self, job, seconds=600):
        self.wait_until(lambda: self.state(job) in ENDED, seconds, pause=0.5)
        return self.state(job)

    def processes(self, **variables):
        """The processes of this cluster that have these environment variables."""
        wanted, found = {**self.env, **variables}.items(), []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if wanted <= process.environ().items():
                    found.append(process)
        return found

    def tasks(self, job):
        """What srun started for a job, by rank."""
        found = {}
        for process in self.processes(SLURM_JOB_ID=job):
            with suppress(psutil.Error):
                env = process.environ()
                if "SLURM_STEP_ID" in env and env["SLURM_TASK_PID"] == str(process.pid):
                    found[int(env["SLURM_PROCID"])] = process
        return [found[rank] for rank in sorted(found)]

    def _start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            subprocess.Popen(
                list(map(str, command)),
                env={"PATH": SEARCH_PATH, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=True,
                preexec_fn=partial(die_with_parent, os.getpid()),
            )

    def start(self):
        folder = self.folder
        settings = {"host": socket.gethostname().partition(".")[0], "folder": folder, "ports": _free_ports(4)}
        first_job = random.SystemRandom().randrange(1, 12_000)
        (folder / "slurm.conf").write_text(_CONFIG.format(**settings, first_job=first_job))
        (folder / "gres.conf").write_text(_DEVICES)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        self.wait_until((folder / "munge.socket").exists, 60, pause=0.05)
        self._start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            self._start(node, "slurmd", "-D", "-N", node)
        self.wait_until(lambda: self.run("sinfo", "--noheader", "--partition=three", "--format=%D %t") == "3 idle", 120)

    def stop(self):
        """Daemons, steps and jobs all carry this cluster's SLURM_CONF, or descend from a process that does."""
        while processes := self.processes():
            for process in list(processes):
                with suppress(psutil.Error):
                    processes += [process.parent()] if process.parent().name() == "slurmstepd" else []
                    processes += process.children(recursive=True)
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(processes, timeout=1)


@contextmanager
def running_cluster():
    with ExitStack() as stack:
        # Not pytest's folder, whose name is too long for a socket.
        cluster = Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))))
        stack.callback(cluster.stop)
        cluster.start()
        yield cluster
