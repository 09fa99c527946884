"""A gang's port is free, is nobody else's, and comes back."""

import asyncio
import socket

import pytest

from slotyard import InvalidRequest, Refused
from taskmanager.ports import PortLeases, address_towards, parse_port_range
from tests.ports import free_ports
from tests.support import require


def in_loop(test):
    async def run():
        test()

    asyncio.run(run())


def test_taskmanagers_on_one_host_never_share_a_port_and_the_task_can_still_bind_it():
    @in_loop
    def _():
        ports = free_ports(2)
        one, other = PortLeases(ports, "one"), PortLeases(ports, "other")
        first, second = one.lease(7), other.lease(7)

        assert {first, second} == set(ports)
        assert one.lease(7) == first
        socket.create_server(("127.0.0.1", first)).close()
        with pytest.raises(Refused, match=f"(?s)node one .* {ports[0]}-{ports[1]} .*--port-range"):
            one.lease(8)
        other.release(7)
        assert one.lease(8) == second
        one.release_all()


def test_port_that_is_listened_on_or_in_time_wait_is_passed_over():
    @in_loop
    def _():
        ports = free_ports(3)
        with (
            socket.create_server(address := ("127.0.0.1", ports[0])) as server,
            socket.create_connection(address),
        ):
            server.accept()[0].close()
        leases = PortLeases(ports, "node")
        with socket.create_server(("127.0.0.2", ports[1])):
            assert leases.lease(1) == ports[2]
            with pytest.raises(Refused):
                leases.lease(2)
        leases.release_all()


def test_ports_take_turns():
    @in_loop
    def _():
        ports = free_ports(3)
        leases, given = PortLeases(ports, "node"), []
        for allocation in range(3):
            given.append(leases.lease(allocation))
            leases.release(allocation)
        assert sorted(given) == list(ports)


def test_lease_lapses_unless_its_slot_opens():
    async def run():
        leases = PortLeases(free_ports(2), "node", unused_seconds=0)
        leases.lease(1)
        leases.keep(1)
        unused = leases.lease(2)
        await asyncio.sleep(0.001)  # Timers fire in order, so the earlier ones have.

        assert leases.lease(3) == unused
        with pytest.raises(Refused):
            leases.lease(4)
        leases.release_all()

    asyncio.run(run())


def test_address_is_the_one_on_the_route_to_the_jobmanager():
    assert asyncio.run(address_towards("localhost:7070")) == "127.0.0.1"


def test_address_may_be_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        require(False, "IPv6 on loopback")
    assert asyncio.run(address_towards("[::1]:7070")) == "::1"


@pytest.mark.parametrize(
    "text", ["", "20000", "30000-20000", "80-90", "60000-65536", "a-b", "2000-3000-4000"]
)
def test_malformed_range_is_refused_with_an_example(text):
    with pytest.raises(InvalidRequest, match="20000-29999"):
        parse_port_range(text)
