"""Finding the IP address and network interface that connect this node to the others.

The node's hostname cannot be used: Debian and Ubuntu resolve it to 127.0.1.1.
"""

import ipaddress
import socket

import psutil

from selfsup.errors import UserError


def route_to(host: str) -> tuple[str, str]:
    """Return the local IP address used to reach `host`, and the address of `host`."""
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # For UDP, this picks a route and sends nothing.
            return probe.getsockname()[0], str(address[0])
    except OSError as error:
        raise UserError(
            f'This node cannot reach MASTER_ADDR={host}: {error.strerror}. Set it to a '
            'name or address of the first node that all nodes can reach.'
        ) from error


def is_loopback(address: str) -> bool:
    """Return whether the IP `address` is a loopback address, such as 127.0.0.1."""
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str) -> str | None:
    """Return the name of the local network interface with `address`, or None."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
