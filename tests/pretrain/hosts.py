"""Two hosts on this machine: network namespaces with their own host names, and /etc/hosts as Debian writes it."""

import ctypes
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.needs import skip_unless
from tests.processes import started

HOSTS = ("alpha", "beta")
# Two cables join them. The hosts' names lead over the second, so that taking the first interface is wrong.
NETWORKS = {"other0": "10.71.0", "main0": "10.72.0"}
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_NETWORK = 0x20000, 0x4000000, 0x40000000


def _run(*words):
    subprocess.run(list(map(str, words)), check=True, timeout=60)


def _on_host(namespace, name, hosts_file, function, *args):
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/run/netns", namespace).open() as file:
        assert libc.setns(file.fileno(), _NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
    assert libc.unshare(_NEW_MOUNTS | _NEW_HOST_NAME) == 0, os.strerror(ctypes.get_errno())
    socket.sethostname(name)
    _run("mount", "--make-rprivate", "/")
    _run("mount", "--bind", hosts_file, "/etc/hosts")
    if not os.environ["GLOO_SOCKET_IFNAME"]:
        del os.environ["GLOO_SOCKET_IFNAME"]
    return function(*args)


class Hosts:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._namespaces = {name: f"polyenc-{uuid.uuid4().hex[:12]}-{name}" for name in HOSTS}
        for name, namespace in self._namespaces.items():
            _run("ip", "netns", "add", namespace)
            stack.callback(_run, "ip", "netns", "delete", namespace)
            self._ip(name, "link set lo up")
            others = [f"{self.address(other)} {other}" for other in HOSTS if other != name]
            (folder / name).write_text("\n".join(["127.0.0.1 localhost", f"127.0.1.1 {name}", *others, ""]))
        for interface in NETWORKS:
            self._ip("alpha", f"link add {interface} type veth peer name {interface} netns {self._namespaces['beta']}")
            for name in HOSTS:
                self._ip(name, f"address add {self.address(name, interface)}/24 dev {interface}")
                self._ip(name, f"link set {interface} up")

    def _ip(self, name, command):
        _run("ip", "-netns", self._namespaces[name], *command.split())

    def address(self, name, interface="main0"):
        return f"{NETWORKS[interface]}.{HOSTS.index(name) + 1}"

    def unplug(self, interface="main0"):
        self._ip("beta", f"link set {interface} down")

    def start(self, function, *args, on=("alpha", "alpha", "beta"), only=None, env=None):
        """A rank on each host of `on`, as torchrun would place them, or `only` some of those ranks."""
        children = []
        for rank in range(len(on)) if only is None else only:
            name = on[rank]
            variables = {
                "RANK": str(rank), "WORLD_SIZE": str(len(on)), "LOCAL_RANK": str(on[:rank].count(name)),
                "MASTER_ADDR": "alpha", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "", **(env or {}),
            }  # fmt: skip
            place = self._namespaces[name], name, self._folder / name
            children += self._stack.enter_context(started(_on_host, *place, function, *args, env=variables))
        return children


@contextmanager
def two_hosts(folder):
    """Neither the hosts nor their processes outlive the block."""
    allowed = os.geteuid() == 0 and shutil.which("ip") and not subprocess.run(["unshare", "-nmu", "true"]).returncode
    skip_unless(allowed, "Network namespaces need root and iproute2")
    with ExitStack() as stack:
        yield Hosts(folder, stack)
