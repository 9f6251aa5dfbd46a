"""The address rule as a pure function: nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from media import MediaError, Policy
from media._sources.addresses import check_addresses, check_host, is_public

PUBLIC = "8.8.8.8 93.184.216.34 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"
NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
    100.100.100.200 168.63.129.16 192.0.0.192 192.0.2.1 192.88.99.1 198.18.0.1 224.0.0.1 239.1.1.1
    240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fec0::1 fc00::1 fd00:ec2::254 ff02::1
    ff0e::1 ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::ffff:224.0.0.1 ::127.0.0.1 ::ffff:0:10.0.0.1
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 3fff::1
"""


@pytest.mark.parametrize("address", PUBLIC.split())
def test_public(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_not_public(address):
    assert not is_public(ip_address(address))


def test_one_private_address_among_public_ones_refuses_the_host():
    check_addresses("a.example", ["8.8.8.8"], Policy())
    with pytest.raises(MediaError, match="not a public address"):
        check_addresses("a.example", ["8.8.8.8", "10.0.0.1"], Policy())


def test_listed_hosts_may_be_private_and_no_others_are_reached():
    policy = Policy(allowed_media_domains=("Files.Example", "[0:0::1]"))
    for host in ("files.example", "files.example.", "::1"):
        check_addresses(host, ["10.0.0.1"], policy)
    for host in ("a.files.example", "files.example.org", "myfiles.example", "8.8.8.8"):
        with pytest.raises(MediaError, match="not in allowed_media_domains"):
            check_host(host, policy)
