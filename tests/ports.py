"""Finds neighbouring ports that nothing uses, below the default range for gangs."""

import secrets
import socket
from contextlib import suppress


def free_ports(count):
    while True:
        first = 12_000 + secrets.randbelow(7000)
        with suppress(OSError):
            for port in range(first, first + count):
                for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                    with socket.socket(type=kind) as probe:
                        probe.bind(("", port))
            return range(first, first + count)
