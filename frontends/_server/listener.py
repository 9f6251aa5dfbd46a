"""Opens the server's listening sockets, at start-up."""

import socket

from engine import StartupError


def listen(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket, or raise a `StartupError` that says why in one line."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
