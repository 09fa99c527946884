"""A JobManager, two TaskManagers and a user, each on a host of its own, over TLS and through partitions."""

import hashlib
import random
import ssl
import sys

import pytest

from slotyard import Command, Executor
from slotyard.wire.access import read_access
from tests.cluster import SLOTYARD
from tests.network import Forwarder, Network, reach_through
from tests.shuffles import assert_shuffles
from tests.support import is_alive, lines_of, until

pytestmark = pytest.mark.slow

# Notes its process, waits for a file, and exits with what the file holds.
GATED = """
me=$SLOTYARD_NODE.$SLOTYARD_TASK_INDEX
echo $$ >>$me.pid
until [ -s $me.exit ]; do sleep 0.05; done
echo "ended on $SLOTYARD_NODE"
exit $(cat $me.exit)
"""

LARGE_VALUES = """
import hashlib, random, socket
from slotyard import Executor

def reverse(data):
    return socket.gethostname(), data[::-1]

data = random.Random(1).randbytes(24 << 20)
for node in ("node1", "node2"):
    with Executor(require={"host": node}) as pool:
        host, result = pool.submit(reverse, data).result(60)
        print(host, hashlib.sha256(result).hexdigest())
"""


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path, "head", "node1", "node2", "laptop") as hosts:
        yield hosts


@pytest.fixture
def start_head(network, cluster):
    def start(*flags):
        listen = ("--host", "0.0.0.0", "--port", 7070)
        cluster.start_jobmanager(*listen, *flags, prefix=network["head"].prefix, wait=False)
        reach_through(cluster, forwarder.address)

    with Forwarder(("127.0.0.1", 7070), dial_from=network["head"]) as forwarder:
        yield start


def start_node(cluster, network, name, wait=True):
    flags = ("--slots", 2, "--label", f"host={name}")
    cluster.start_taskmanager(name, *flags, prefix=network[name].prefix, wait=wait)


def started(directory, task):
    return int(until(lambda: lines_of(directory / f"{task}.pid"), 60, f"{task} to start")[0])


def states(client):
    return {node.name: node.state for node in client.nodes()}


def test_commands_logs_and_large_values_cross_hosts(network, cluster, start_head):
    start_head()
    for name in ("node1", "node2"):
        start_node(cluster, network, name, wait=False)
    cluster.await_nodes("node1", "node2")
    access = read_access(cluster.jobmanager.state_dir / "access.json")
    assert access.address == "head:7070" and access.ca

    def on_laptop(*command):
        return network["laptop"].run(*command, env=cluster.env).stdout

    for job, name in enumerate(("node1", "node2"), 1):
        assert on_laptop(*SLOTYARD, "run", "--require", f"host={name}", "--", "hostname") == f"{name}\n"
        assert on_laptop(*SLOTYARD, "logs", job) == f"{name}\n"
    # The certificate does not hold this address.
    by_number = ("--address", f"{network['head'].address}:7070")
    numbers = on_laptop(*SLOTYARD, "run", *by_number, "--array", "1-200", "--", "echo", "{index}")
    assert sorted(map(int, numbers.split())) == list(range(1, 201))

    digest = hashlib.sha256(random.Random(1).randbytes(24 << 20)[::-1]).hexdigest()
    assert on_laptop(sys.executable, "-c", LARGE_VALUES) == f"node1 {digest}\nnode2 {digest}\n"
    cluster.assert_settled()


def test_shuffles_cross_hosts_over_tls(network, cluster, start_head, tmp_path):
    start_head()
    for name in ("node1", "node2"):
        flags = ("--slots", 1, "--data-port", 7071)
        cluster.start_taskmanager(name, *flags, prefix=network[name].prefix, wait=False)
    cluster.await_nodes("node1", "node2")
    assert_shuffles(cluster, tmp_path)

    pem = (cluster.taskmanagers["node1"].state_dir / "data-tls.pem").read_text()
    with Forwarder((network["node1"].address, 7071), dial_from=network["laptop"]) as forwarder:
        assert ssl.get_server_certificate(forwarder.server_address, timeout=30) in pem
    assert network["node1"].run(*SLOTYARD, "health", "--data-port", 7071).stdout == "healthy\n"


def test_long_partition_requeues_tasks_and_only_one_outcome_counts(network, cluster, start_head, tmp_path):
    start_head("--heartbeat-timeout", "4s")
    start_node(cluster, network, "node1")
    client = cluster.client()
    job = client.submit(Command(GATED, array=range(2), cwd=tmp_path))
    ends_unheard, runs_on = started(tmp_path, "node1.0"), started(tmp_path, "node1.1")
    start_node(cluster, network, "node2")

    network.cut("node1")
    (tmp_path / "node1.0.exit").write_text("7")
    until(lambda: not is_alive(ends_unheard))
    for task in ("node2.0", "node2.1"):
        started(tmp_path, task)
    assert states(client) == {"node1": "DEAD", "node2": "ALIVE"}
    assert is_alive(runs_on)

    network.heal("node1")
    cluster.await_nodes("node1")
    assert not is_alive(runs_on), "a node ends its stale tasks before it offers any slot"
    assert job.status().tasks == {"RUNNING": 2}

    for task in ("node2.0", "node2.1"):
        (tmp_path / f"{task}.exit").write_text("0")
    assert job.wait(30).tasks == {"FINISHED": 2}
    assert [(task.node, task.attempt, task.exit_code) for task in job.tasks()] == [("node2", 1, 0)] * 2
    assert job.logs() == "ended on node2\n" * 2
    assert [len(lines_of(path)) for path in tmp_path.glob("*.pid")] == [1] * 4
    client.submit(Command(["true"], require={"host": "node1"})).wait(30)
    cluster.assert_settled()


def test_short_partition_loses_nothing(network, cluster, start_head, tmp_path):
    def gated_call(directory):
        import os
        import time

        with (directory / "call.pid").open("a") as file:
            print(os.getpid(), file=file)
        while not (directory / "call.go").exists():
            time.sleep(0.05)
        (directory / "call.done").touch()
        return b"x" * (1 << 20)

    start_head("--heartbeat-timeout", "60s")
    start_node(cluster, network, "node1")
    client = cluster.client()
    job = client.submit(Command(GATED, array=range(1), cwd=tmp_path))
    with Executor(client=client) as pool:
        future = pool.submit(gated_call, tmp_path)
        try:
            command = started(tmp_path, "node1.0")
            started(tmp_path, "call")
            until(lambda: job.status().tasks == {"RUNNING": 1})

            network.cut("node1")
            (tmp_path / "node1.0.exit").write_text("0")
            (tmp_path / "call.go").touch()
            until(lambda: not is_alive(command) and (tmp_path / "call.done").exists())
            with pytest.raises(TimeoutError):
                future.result(2)
            assert job.status().tasks == {"RUNNING": 1}
        finally:
            (tmp_path / "call.go").touch()
            network.heal("node1")
        assert future.result(60) == b"x" * (1 << 20)
    job.wait(60)
    assert [(task.node, task.attempt) for task in job.tasks()] == [("node1", 0)]
    assert job.logs() == "ended on node1\n"
    assert [len(lines_of(path)) for path in tmp_path.glob("*.pid")] == [1, 1]
    assert len({event["instance"] for event in cluster.taskmanagers["node1"].events("registered")}) == 1
    cluster.assert_settled()
