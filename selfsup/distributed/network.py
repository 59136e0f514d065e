"""Finding the address and interface by which this node reaches the others.

A node's own name is no guide: Debian and Ubuntu resolve it to 127.0.1.1.
"""

import ipaddress
import socket

import psutil

from selfsup.errors import UserError


def route_to(host: str) -> tuple[str, str]:
    """Return our address on the route to `host`, and the address of `host`."""
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # This picks a route, and sends nothing.
            return probe.getsockname()[0], str(address[0])
    except OSError as error:
        raise UserError(
            f'This node cannot reach MASTER_ADDR={host}: {error.strerror}. Give a name '
            'or an address of the first node that all nodes know.'
        ) from error


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str) -> str | None:
    """Name the network interface that has one of this node's addresses."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
