import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.harness import ports

KERNELS_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")


@pytest.mark.skipif(not KERNELS_RANGE.exists(), reason="only Linux states its range there")
def test_the_kernel_gives_a_reserved_port_to_nobody():
    lowest, _ = map(int, KERNELS_RANGE.read_text().split())
    assert ports.reserve_port() < lowest


def test_a_port_is_reserved_once_in_all_processes(monkeypatch):
    port = ports.reserve_port()
    monkeypatch.setattr(ports, "_PORTS", [port])
    with pytest.raises(RuntimeError, match="is in use"):
        ports.reserve_port()
    program = f"from bench.harness import ports; ports._PORTS = [{port}]; ports.reserve_port()"
    other = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "is in use" in other.stderr


def test_a_port_that_something_listens_on_is_passed_over(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(ports, "_PORTS", [listener.getsockname()[1]])
        with pytest.raises(RuntimeError, match="is in use"):
            ports.reserve_port()
