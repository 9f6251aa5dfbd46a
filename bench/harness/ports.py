"""Reserves loopback ports for servers that bind them later, in another process.

A port that the kernel has picked is free again once its socket closes, so any `bind` to port 0 or
any `connect` can take it in the seconds that a server needs to start. The ports here lie below the
range that kernels pick from. A UDP socket on the same number is the lock that keeps other tests and
benchmarks away, and the kernel releases it when this process ends.
"""

import random
import socket

_PORTS = range(20_000, 32_768)
_locks: list[socket.socket] = []


def reserve_port() -> int:
    """Return a TCP port on loopback that no other caller gets while this process lives."""
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock.close()
        else:
            _locks.append(lock)
            return port
    raise RuntimeError(f"every port from {_PORTS[0]} to {_PORTS[-1]} is in use")
