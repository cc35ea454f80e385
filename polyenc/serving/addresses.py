"""Where the server listens."""

import ipaddress
import re
import socket

from polyenc_core.errors import UserError, system_reason


def is_loopback(host: str, own_name: str = "localhost") -> bool:
    """
    >>> [is_loopback(host) for host in ("localhost", "127.0.0.2", "::1", "0.0.0.0", "127.0.0.1.example.org")]
    [True, True, True, False, False]
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("localhost", own_name.lower())


def host_in(header: str) -> str:
    """Empty if the Host header is malformed.

    >>> [host_in(header) for header in ("localhost:80", "[::1]", "[", "localhost:80@example.org")]
    ['localhost', '::1', '', '']
    """
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:[]+))(?::\d*)?", header)
    return match[1] or match[2] if match else ""


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, TypeError) as error:  # The second, for a name that cannot be encoded.
        reason = system_reason(error).partition(" (while")[0]
        raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host.") from None
    # Connections inherit this. asyncio sets it only on sockets of its own, and without it each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
