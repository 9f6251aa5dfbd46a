"""The rules on which hosts and addresses a URL may reach.

They run on the event loop, and nothing here touches the network.
"""

from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from media._errors import MediaError
from media._policy import Policy

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# These ranges are not public, but `is_global` accepts them in some or all versions of Python.
_SPECIAL_NETWORKS = (
    ip_network("192.0.0.0/24"),  # Protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("168.63.129.16/32"),  # Azure's host agent, private in all but its number
    ip_network("2001::/23"),  # Protocol assignments, Teredo among them
    ip_network("2002::/16"),  # 6to4
    ip_network("3fff::/20"),  # Documentation
)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """Say whether `address` is an ordinary unicast address on the internet."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped is not None or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _SPECIAL_NETWORKS)
    return address.is_global and not special


def check_host(host: str, policy: Policy) -> None:
    """Refuse a host that the policy's list leaves out. This comes before any DNS query."""
    allowed = policy.allowed_media_domains
    if allowed and _canonical(host) not in map(_canonical, allowed):
        raise MediaError(f"the host {host} is not in allowed_media_domains")


def check_addresses(host: str, addresses: Sequence[str], policy: Policy) -> None:
    """Refuse `host` unless it is listed, or there is no list and all its addresses are public."""
    check_host(host, policy)
    if policy.allowed_media_domains:
        return
    if not all(is_public(ip_address(address)) for address in addresses):
        raise MediaError(
            f"the host {host} is not a public address; list it in allowed_media_domains to allow it"
        )


def _canonical(host: str) -> str:
    """Return the one spelling of a host name or an IP address by which hosts are compared."""
    host = host.strip("[]").removesuffix(".").lower()
    with suppress(ValueError):
        return str(ip_address(host))
    return host
