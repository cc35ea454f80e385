"""Reaching the store on rank 0, and choosing the network interface that joins the hosts."""

import datetime
import ipaddress
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import psutil
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from polyenc_core.errors import RunFailed, first_line
from pretrain.engine.cluster.placement import RENDEZVOUS_FILE, Placement, host_name, meeting_point

NETWORK_ADVICE = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network that joins the hosts, "
    "and check that no firewall stands between them."
)
# Longer than anyone waits: the heartbeat enforces the timeout, and names the rank.
_STORE_TIMEOUT = datetime.timedelta(days=20)
_CONNECT_SECONDS = 3


@cache  # A process may join several times, and its server must stay.
class MeetingPoint:
    """The store in which ranks find each other: a file under `--nproc`, or else a port on rank 0's host."""

    def __init__(self, placement: Placement) -> None:
        self._file = os.environ.get(RENDEZVOUS_FILE)
        # The IP address at which this host has reached the store.
        self.reached_at = "127.0.0.1"
        if self._file:
            self.name = "this machine"
            return
        self._address, self._port = meeting_point()
        self.name = f"{self._address}:{self._port}"
        # Rank 0 holds several sockets for each rank, and 1,024 is a common limit.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            self._server = self._serve()

    def _serve(self) -> Store:
        try:
            listener = None
            if self._address == "127.0.0.1":  # torch would listen on every interface.
                listener = socket.create_server((self._address, self._port), backlog=socket.SOMAXCONN).detach()
            return TCPStore("127.0.0.1", self._port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
        except (RuntimeError, OSError) as error:
            raise RunFailed(
                f"Rank 0 on {host_name()} cannot listen on port {self._port} ({first_line(error)[-160:]}). "
                "Choose another with MASTER_PORT."
            ) from None

    def connect(self) -> Store:
        """A new connection. Raises OSError while nothing listens, where torch would retry unseen."""
        if self._file:
            store: Store = FileStore(self._file)
            store.set_timeout(_STORE_TIMEOUT)
            return store
        with socket.create_connection((self._address, self._port), _CONNECT_SECONDS) as probe:
            self.reached_at = probe.getpeername()[0]
        return TCPStore(self.reached_at, self._port, timeout=_STORE_TIMEOUT)


def choose_gloo_interface(first_host_addresses: Sequence[str]) -> None:
    """Have gloo use the interface that routes to rank 0's host, unless the user has chosen one.

    By itself gloo listens where the host's name resolves to, which on Debian is 127.0.1.1. MASTER_ADDR may resolve
    so too on the first host, so the addresses are those at which the ranks reached it, this rank's first.
    """
    loopback = socket.if_indextoname(1)
    address = next((address for address in first_host_addresses if not ipaddress.ip_address(address).is_loopback), None)
    if address is None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        return
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((address, 1))  # This only looks the route up, and sends nothing.
        source = route.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if name != loopback and any(entry.address.partition("%")[0] == source for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
