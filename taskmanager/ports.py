"""Sets ports aside for gangs to meet at, and finds the address at which other nodes reach this one."""

import asyncio
import errno
import re
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from slotyard.errors import InvalidRequest, Refused
from slotyard.wire.access import split_address

UNUSED_SECONDS: Final = 60.0
"""A lease lapses if its slot has not been opened after this long."""
_RESOLVE_SECONDS: Final = 2.0
_EPHEMERAL_RANGE: Final = Path("/proc/sys/net/ipv4/ip_local_port_range")
_IANA_EPHEMERAL: Final = range(49152, 65536)


def parse_port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text.strip())
    if not match or not 1024 <= int(match[1]) <= int(match[2]) <= 65535:
        raise InvalidRequest(
            f"--port-range: {text[:40]!r} is not like 20000-29999, counting upwards within 1024-65535"
        )
    return range(int(match[1]), int(match[2]) + 1)


def format_port_range(ports: range) -> str:
    return f"{ports[0]}-{ports[-1]}"


def ephemeral_ports() -> range:
    """The kernel gives these to outgoing connections, so one that is free now may not be in a moment."""
    try:
        first, last = map(int, _EPHEMERAL_RANGE.read_text().split())
    except (OSError, ValueError):
        return _IANA_EPHEMERAL
    return range(first, last + 1)


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


@dataclass(slots=True)
class _Lease:
    port: int
    lock: socket.socket
    lapse: asyncio.TimerHandle | None = None


class PortLeases:
    """A lease holds the UDP port of the same number: other TaskManagers see it, and TCP ignores it."""

    def __init__(self, ports: range, node: str, unused_seconds: float = UNUSED_SECONDS) -> None:
        self._ports = ports
        self._node = node
        self._unused_seconds = unused_seconds
        self._leases: dict[int, _Lease] = {}
        # Ports take turns, so that a straggler from an ended gang does not dial into the next.
        self._turn = secrets.randbelow(len(ports))

    def lease(self, allocation: int) -> int:
        """The allocation's port, until `release`, or until it lapses for want of `keep`. Raises Refused."""
        if allocation not in self._leases:
            self._leases[allocation] = self._next_free()
        self.keep(allocation)
        lease = self._leases[allocation]
        lease.lapse = asyncio.get_running_loop().call_later(self._unused_seconds, self.release, allocation)
        return lease.port

    def keep(self, allocation: int) -> None:
        if (lease := self._leases.get(allocation)) and lease.lapse:
            lease.lapse.cancel()

    def release(self, allocation: int) -> None:
        self.keep(allocation)
        if lease := self._leases.pop(allocation, None):
            lease.lock.close()

    def release_all(self) -> None:
        for allocation in list(self._leases):
            self.release(allocation)

    def _next_free(self) -> _Lease:
        cause = "all are in use"
        try:
            for _ in self._ports:
                self._turn = (self._turn + 1) % len(self._ports)
                if lock := _claim(port := self._ports[self._turn]):
                    return _Lease(port, lock)
        except OSError as error:
            cause = error.strerror or str(error)
        raise Refused(
            f"node {self._node} has no free port in {format_port_range(self._ports)} for the gang to meet "
            f"at: {cause}\nstart its TaskManager with a wider --port-range"
        )


def _claim(port: int) -> socket.socket | None:
    lock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        lock.bind(("127.0.0.1", port))
        _probe(port)
    except OSError as error:
        lock.close()
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            return None
        raise
    return lock


def _probe(port: int) -> None:
    """Without SO_REUSEADDR, a bind to all addresses fails if any has the port, even in TIME_WAIT."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                probe.bind(("", port))
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise


async def address_towards(peer: str) -> str:
    """This machine's address on the route to HOST:PORT, or failing that its name. No packet is sent."""
    with suppress(OSError):  # Which includes the timeout.
        async with asyncio.timeout(_RESOLVE_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(*split_address(peer), type=socket.SOCK_DGRAM)
        # IPv4 first, since not every program that reads MASTER_ADDR can take the other kind.
        for family, kind, _, _, address in sorted(found, key=lambda each: each[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return socket.gethostname()
