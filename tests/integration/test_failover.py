"""Clients, nodes and shims follow the leader of a PostgreSQL journal, and a mixed load loses nothing."""

import asyncio
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import grpc
import pytest

from slotyard import AsyncClient, Client, Command, Executor, Flow
from slotyard.command import spec_to_submit
from slotyard.wire.access import home
from slotyard.wire.channels import metadata, open_channel
from slotyard.wire.v1 import jobs_pb2, jobs_pb2_grpc
from tests.integration.yards import Starts, Yard
from tests.kubernetes import node as kubernetes_node
from tests.kubernetes import pod as kubernetes_pod
from tests.pods import as_text, pod
from tests.postgres import Postgres
from tests.standbys import Standbys
from tests.support import is_alive, until

pytestmark = pytest.mark.slow

LARGE = 300_000


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def standbys(cluster, postgres):
    with closing(Standbys(cluster, postgres.new_database())) as members:
        members.add()
        members.leader()
        yield members


class Load:
    """Work of every kind. Some of each runs, and waits at a gate, and some has yet to start."""

    def __init__(self, cluster, gates, threads):
        self.cluster, self.client = cluster, Client(cluster.access)
        self.gates = [gates.beside(name) for name in ("array", "calls", "flow")]
        array, calls, flow = self.gates
        self.pods = Starts(gates.directory)
        (upload := gates.directory / "upload").mkdir()
        (upload / "shipped").write_text("from the upload\n")
        self.array = self.client.submit(array.command(2, cpus=0.1))
        self.later = self.client.submit(
            Command(["cat", "shipped"], array=range(3), cwd=upload, upload=True, after=[self.array.id])
        )
        self.pool, call, step = Executor(2, client=self.client, cpus=0.1), calls.function(), flow.function()
        self.futures = [
            self.pool.submit(lambda index, data: data * (call(index) + 1), index, bytes([index]) * LARGE)
            for index in range(4)
        ]
        squares = Flow("squares", parallelism=1, cpus=0.1).from_iterable(range(3)).map(step)
        self.collected = threads.submit(squares.collect, self.client)
        self.awaited = threads.submit(asyncio.run, self._await_array())
        (manifest := gates.directory / "pod.yaml").write_text(
            as_text(pod("web", self.pods.container(), restartPolicy="Never"))
        )
        self.waiting = cluster.spawn_cli("wait", self.later.id)
        cluster.cli("apply", "-f", manifest)
        self.pids = [
            pid
            for each, count in zip(self.gates, (2, 2, 1), strict=True)
            for _, pid, _ in each.started(count)
        ]
        self.pids += self.pods.alive("web").values()

    async def _await_array(self):
        async with AsyncClient(self.cluster.access) as client:
            return await (await client.job(self.array.id)).wait()

    def finish(self):
        assert all(map(is_alive, self.pids))
        for each in self.gates:
            each.end()
        self.pods.end("web")
        assert self.waiting.wait(30) == 0
        assert self.awaited.result(30).tasks == {"FINISHED": 2}
        assert self.later.logs() == "from the upload\n" * 3
        for index, future in enumerate(self.futures):
            assert future.result(30) == bytes([index]) * LARGE * (index * index + 1)
        assert self.collected.result(30) == [0, 1, 4]
        until(lambda: self.cluster.json("pods")[0]["state"] == "Succeeded")
        assert [each.indexes() for each in self.gates] == [[0, 1], [0, 1, 2, 3], [0, 1, 2]]
        assert self.pods.names() == ["web"]
        self.pool.shutdown()

    def close(self):
        self.waiting.kill()
        self.waiting.communicate()
        self.client.close()
        self.gates[0].end()


@pytest.fixture
def load(cluster, standbys, gates):
    """All of it starts from an access file that names only the first JobManager."""
    with closing(Yard(cluster)) as yard, ThreadPoolExecutor() as threads:
        cluster.access = cluster.directory / "handed-out.json"
        replace(standbys.access(cluster.jobmanager), standbys=()).save(cluster.access)
        cluster.env["SLOTYARD_ACCESS"] = str(cluster.access)
        yard.start_shim()
        cluster.start_taskmanager("node1", "--slots", 2)
        with closing(Load(cluster, gates, threads)) as running:
            address = standbys.access(standbys.add()).address
            until(lambda: is_noted(address, cluster.directory / "home") and is_noted(address, home()))
            yield running


def is_noted(address, directory):
    return any(address in memo.read_text() for memo in directory.glob("jobmanagers/[!.]*"))


def test_a_client_that_missed_a_new_standby_learns_of_it_from_another(cluster, standbys):
    cluster.start_taskmanager("node1", "--slots", 1)
    job = cluster.client().submit(
        Command("echo begun; until [ -e end ]; do sleep 0.05; done", cwd=cluster.directory)
    )
    file = cluster.directory / "handed-out.json"
    replace(standbys.access(cluster.jobmanager), standbys=()).save(file)
    with cluster.spawn_cli("logs", "--follow", job.id, "--access", file) as follower:
        try:
            assert follower.stdout.readline() == b"begun\n"
            follower.send_signal(signal.SIGSTOP)
            address = standbys.access(standbys.add()).address
            until(lambda: is_noted(address, cluster.directory / "home"))
            cluster.jobmanager.kill()
            follower.send_signal(signal.SIGCONT)
            (cluster.directory / "end").touch()

            assert follower.wait(30) == 0
        finally:
            follower.kill()


def assert_new_work_runs_once(cluster, load):
    """The command begins before there is a leader."""
    assert cluster.cli("run", "--name", "new", "--cpus", "0.1", "--", "echo", "ran").stdout == "ran\n"
    assert [job.name for job in load.client.jobs()].count("new") == 1


def test_killing_the_leader_loses_nothing(cluster, standbys, load):
    cluster.jobmanager.kill()

    assert_new_work_runs_once(cluster, load)
    load.finish()
    assert not standbys.members[1].events("node_lost")
    assert "goaway" not in cluster.taskmanagers["node1"].log.read_text()


def test_a_paused_leader_is_left_and_does_nothing_when_it_resumes(cluster, standbys, load, postgres):
    old, new = standbys.members
    access, node = standbys.access(old), cluster.taskmanagers["node1"]
    spec, _ = spec_to_submit(Command(["touch", cluster.directory / "stale"], name="stale", cpus=0.1))
    with open_channel(access) as channel:
        jobs = jobs_pb2_grpc.JobsStub(channel)
        jobs.ListNodes(jobs_pb2.ListNodesRequest(), metadata=metadata(access))
        old.signal(signal.SIGSTOP)
        # It finds this in its socket when it resumes, and the node and the client have moved on by then.
        stale = jobs.SubmitJob.future(jobs_pb2.SubmitJobRequest(spec=spec), metadata=metadata(access))
        assert_new_work_runs_once(cluster, load)
        submitted = postgres.sql("SELECT id FROM slotyard.jobs ORDER BY id", standbys.url)

        old.signal(signal.SIGCONT)

        assert stale.exception(30).code() is grpc.StatusCode.UNAVAILABLE
    load.finish()
    assert postgres.sql("SELECT id FROM slotyard.jobs ORDER BY id", standbys.url) == submitted
    assert not (cluster.directory / "stale").exists()
    first, second = (event["epoch"] for event in node.events("registered"))
    assert first < second and standbys.leader() is new and not new.events("node_lost")


def test_restarting_the_database_loses_nothing(cluster, standbys, load, postgres):
    postgres.restart(crash=True)

    assert_new_work_runs_once(cluster, load)
    load.finish()


def test_the_kubernetes_shim_follows_the_leader(cluster, standbys, kubernetes_yard, control_plane):
    standbys.add()
    control_plane.create(kubernetes_node("n", cpu=2), kubernetes_pod("before", 1))
    kubernetes_yard.start_shim()
    kubernetes_yard.await_count(1)

    cluster.jobmanager.kill()
    control_plane.create(kubernetes_pod("after", 1))

    kubernetes_yard.await_recoveries(2)
    assert kubernetes_yard.await_count(2) == {"n": 2}


def test_a_standbys_address_or_a_list_leads_to_the_leader(cluster, standbys):
    leader, standby = (standbys.access(each).address for each in (cluster.jobmanager, standbys.add()))
    with closing(socket.create_server(("127.0.0.1", 0))) as silent:
        for address in (standby, f"127.0.0.1:{silent.getsockname()[1]},{leader}"):
            assert json.loads(cluster.cli("nodes", "--json", "--address", address).stdout) == []
