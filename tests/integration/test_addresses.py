"""Commands, logs and calls need only a node's outgoing connection, whatever the names and addresses."""

import socket

import pytest

from slotyard import Command, Executor
from slotyard.wire.access import read_access
from tests.network import Forwarder, Network, port_of, reach_through, start_with_tls
from tests.support import require, until

LARGE = 4 << 20


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path, "head", "node1") as hosts:
        yield hosts


def assert_work_runs(cluster):
    client = cluster.client()
    job = client.submit(Command("echo hello from $SLOTYARD_NODE"))
    job.wait(30)
    assert job.logs() == "hello from node1\n"
    with Executor(client=client) as pool:
        assert pool.submit(bytes.upper, b"x" * LARGE).result(30) == b"X" * LARGE
    cluster.assert_settled()


@pytest.mark.parametrize("tls", [False, True], ids=["plaintext", "tls"])
def test_node_behind_a_port_forwarder(cluster, tls):
    start_with_tls(cluster) if tls else cluster.start_jobmanager()
    with Forwarder(("127.0.0.1", port_of(cluster))) as forwarder:
        cluster.start_taskmanager("node1", "--address", forwarder.address)
        assert_work_runs(cluster)
        assert forwarder.forwarded_bytes > 2 * LARGE, "bulk bytes must take the same way as heartbeats"


def test_node_that_advertises_a_closed_port(cluster):
    cluster.start_jobmanager()
    node = cluster.start_taskmanager("node1", "--advertise", "127.0.0.2")
    (event,) = node.events("taskmanager_started")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", event["data_port"]), 5)

    assert [each.host for each in cluster.client().nodes()] == ["127.0.0.2"]
    assert_work_runs(cluster)


def test_cluster_on_ipv6_loopback(cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        require(False, "IPv6 on loopback")
    cluster.start(jobmanager_flags=("--host", "[::1]"))

    assert read_access(cluster.access).address == f"[::1]:{port_of(cluster)}"
    assert_work_runs(cluster)


def test_hosts_whose_own_names_resolve_to_loopback(network, cluster):
    for name in network.hosts:
        network.set_names(name, **{name: "127.0.1.1"})
    cluster.start_jobmanager("--host", "0.0.0.0", prefix=network["head"].prefix, wait=False)
    with Forwarder(("127.0.0.1", port_of(cluster)), dial_from=network["head"]) as forwarder:
        assert read_access(cluster.access).address == f"head:{port_of(cluster)}"
        reach_through(cluster, forwarder.address)
        cluster.start_taskmanager("node1", prefix=network["node1"].prefix)

        assert [node.host for node in cluster.client().nodes()] == ["node1"]
        assert_work_runs(cluster)
    assert not cluster.jobmanager.events("host_is_only_loopback")


def test_listening_on_a_name_that_resolves_to_loopback_gets_a_warning(network, cluster):
    network.set_names("head", head="127.0.1.1")
    jobmanager = cluster.start_jobmanager("--host", "head", prefix=network["head"].prefix, wait=False)
    until(lambda: jobmanager.events("jobmanager_ready"))

    (warning,) = jobmanager.events("host_is_only_loopback")
    assert "127.0.1.1" in warning["cause"]
    assert "--host 0.0.0.0 --advertise head" in warning["way_out"]
