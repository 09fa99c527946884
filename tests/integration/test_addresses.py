"""Commands, logs and calls need only a node's outgoing connection, whatever the names and addresses.

Shuffles need each node's data port too.
"""

import socket

import pytest

from slotyard import Command, Executor, JobFailed
from slotyard.wire.access import read_access
from tests.network import Forwarder, Network, port_of, reach_through, start_with_tls
from tests.ports import free_ports
from tests.shuffles import assert_shuffles, crossing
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


def require_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        require(False, "IPv6 on loopback")


@pytest.mark.slow
def test_shuffle_from_a_closed_port_names_both_nodes_and_the_flag(cluster, tmp_path):
    cluster.start(slots=1)
    cluster.start_taskmanager("node2", "--slots", 1, "--advertise", "127.0.0.2")

    with pytest.raises(JobFailed, match="node node1 cannot reach the data port of node node2") as raised:
        crossing(tmp_path, strategy="eager").collect(cluster.client())
    assert "127.0.0.2:" in str(raised.value) and "--advertise" in str(raised.value)
    cluster.assert_settled()


@pytest.mark.slow
def test_shuffle_through_a_forwarded_data_port(cluster, tmp_path):
    cluster.start(slots=1)
    (port,) = free_ports(1)
    with Forwarder(("127.0.0.1", port)) as forwarder:
        cluster.start_taskmanager(
            "node2", "--slots", 1, "--data-port", port, "--advertise", forwarder.address
        )
        assert_shuffles(cluster, tmp_path)
        assert forwarder.forwarded_bytes


@pytest.mark.slow
def test_shuffle_on_ipv6_loopback(cluster, tmp_path):
    require_ipv6()
    cluster.start(taskmanagers=2, slots=1, jobmanager_flags=("--host", "[::1]"))

    assert_shuffles(cluster, tmp_path)
    assert cluster.taskmanagers["node1"].events("data_port_open")[-1]["address"].startswith("[::1]:")


@pytest.mark.slow
def test_shuffle_with_a_node_beside_a_jobmanager_whose_name_resolves_to_loopback(network, cluster, tmp_path):
    for name in network.hosts:
        network.set_names(name, **{name: "127.0.1.1"})
    cluster.start_jobmanager("--host", "0.0.0.0", prefix=network["head"].prefix, wait=False)
    with Forwarder(("127.0.0.1", port_of(cluster)), dial_from=network["head"]) as forwarder:
        reach_through(cluster, forwarder.address)
        for name, host in network.hosts.items():
            cluster.start_taskmanager(f"on-{name}", "--slots", 1, prefix=host.prefix)
        assert_shuffles(cluster, tmp_path)


def test_cluster_on_ipv6_loopback(cluster):
    require_ipv6()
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
