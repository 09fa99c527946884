"""A gang starts together, finds itself, and stops together."""

import json
import socket
import sys
from collections import Counter

import pytest

from slotyard import Command, Executor, InvalidRequest, JobFailed, Refused
from tests.ports import free_ports
from tests.support import is_alive, lines_of, until

# Rank 0 listens, and rank 1 dials it. Both then run until told how to exit.
MEET = """
import json, os, pathlib, socket, sys, time
env, directory = dict(os.environ), pathlib.Path(sys.argv[1])
address, attempt = (env["MASTER_ADDR"], int(env["MASTER_PORT"])), env["SLOTYARD_ATTEMPT"]
if env["RANK"] == "0":
    peer = socket.create_server(address).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.02)
peer.sendall(env["SLOTYARD_JOB_ID"].encode())
assert peer.recv(20).decode() == env["SLOTYARD_JOB_ID"]
with open(directory / ("met." + attempt), "a") as met:
    met.write(json.dumps(env | {"pid": os.getpid()}) + "\\n")
order = directory / ("exit.%s.%s" % (attempt, env["RANK"]))
while not (order.exists() and order.read_text()):
    time.sleep(0.02)
sys.exit(int(order.read_text()))
"""


def met(directory, attempt=0):
    """The environments of both members, by rank, once they have exchanged a message."""
    until(lambda: len(lines_of(directory / f"met.{attempt}")) == 2, what="the gang to meet")
    return sorted(map(json.loads, lines_of(directory / f"met.{attempt}")), key=lambda env: env["RANK"])


def test_two_gangs_meet_at_their_own_free_ports_and_fail_or_restart_whole(cluster, tmp_path):
    ports = free_ports(5)
    flags = ("--port-range", f"{ports[0]}-{ports[-1]}")
    client = cluster.start(taskmanagers=2, taskmanager_flags=flags).client()
    once, twice = tmp_path / "once", tmp_path / "twice"
    with socket.create_server(("127.0.0.1", ports[1])):
        jobs = []
        for directory, retries in ((once, 0), (twice, 1)):
            directory.mkdir()
            jobs.append(
                client.submit(Command([sys.executable, "-c", MEET, directory], nodes=2, retries=retries))
            )
        gangs = [met(once), met(twice)]

    used = [{int(env["MASTER_PORT"]) for env in gang} for gang in gangs]
    assert len(used[0]) == len(used[1]) == 1
    assert used[0] != used[1]
    assert used[0] | used[1] <= set(ports) - {ports[1]}
    for gang in gangs:
        assert {env["SLOTYARD_NODE"] for env in gang} == {"node1", "node2"}
        for rank, env in enumerate(gang):
            assert [env[name] for name in ("RANK", "NODE_RANK", "PET_NODE_RANK")] == [str(rank)] * 3
            assert [env[name] for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == ["2", "0", "1"]

    (once / "exit.0.1").write_text("1")
    with pytest.raises(JobFailed, match=r"(rank|task) 1\b.*exit code 1"):
        jobs[0].wait(30)
    assert [(task.index, task.reason) for task in jobs[0].tasks()] == [(0, "canceled"), (1, "exit-code")]
    assert not any(is_alive(env["pid"]) for env in gangs[0])
    assert all(is_alive(env["pid"]) for env in gangs[1])

    (twice / "exit.0.1").write_text("1")
    met(twice, attempt=1)
    assert not any(is_alive(env["pid"]) for env in gangs[1])
    for rank in "01":
        (twice / f"exit.1.{rank}").write_text("0")
    jobs[1].wait(30)
    assert [task.attempt for task in jobs[1].tasks()] == [1, 1]
    cluster.assert_settled()


def test_gang_with_no_free_port_fails_and_names_the_flag(cluster):
    (port,) = free_ports(1)
    client = cluster.start(taskmanager_flags=("--port-range", f"{port}-{port}")).client()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(JobFailed, match="--port-range"):
        client.submit(Command(["true"], gang=2)).wait(30)
    for _ in range(2):  # The second gets the port that the first has given back.
        job = client.submit(Command("echo $MASTER_PORT", gang=2))
        job.wait(30)
        assert job.logs().split() == [str(port)] * 2
    cluster.assert_settled()


def test_range_that_outgoing_connections_also_use_gets_a_warning(cluster):
    node = cluster.start_taskmanager("node1", "--port-range", "1024-65535", wait=False)
    (warning,) = until(lambda: node.events("port_range_overlaps_ephemeral"))
    assert warning["port_range"] == "1024-65535"


def test_members_that_share_nodes_know_their_places_whatever_the_submitter_had_set(shared):
    names = "$RANK $SLOTYARD_TASK_COUNT $WORLD_SIZE $NODE_RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $PET_NNODES"
    stale = {"RANK": "9", "WORLD_SIZE": "9", "PET_NNODES": "9"}
    script = f"echo {{index}} {names} $MASTER_ADDR"

    gang = shared.cli("run", "--gang", 4, "--env", "MASTER_ADDR=mine", "--", "sh", "-c", script, env=stale)
    alone = shared.cli("run", "--", "sh", "-c", "echo $RANK$PET_NNODES", env=stale)

    expected = [f"{rank} {rank} 4 4 {rank // 2} {rank % 2} 2 4 mine" for rank in range(4)]
    assert sorted(gang.stdout.splitlines()) == expected
    assert alone.stdout == "\n"


def test_run_names_the_member_that_failed_first(shared):
    script = "[ $RANK = 2 ] && { echo broken >&2; exit 5; }; sleep 100"

    done = shared.cli("run", "--gang", 3, "--", "sh", "-c", script, status=1)

    assert "broken\n" in done.stderr
    assert "task 2: exit code 5" in done.stderr


def test_retry_runs_the_whole_gang_again(shared, tmp_path):
    script = f"[ $RANK = 0 ] || [ -e {tmp_path}/fixed ]"
    job = shared.client().submit(Command(script, gang=2))
    with pytest.raises(JobFailed):
        job.wait(30)
    (tmp_path / "fixed").touch()

    again = job.retry().wait(30)

    assert (again.gang, again.tasks) == (2, {"FINISHED": 2})


def test_impossible_gangs_are_refused(shared):
    client = shared.client()
    with pytest.raises(Refused, match="5"):
        client.submit(Command(["true"], gang=5))
    with pytest.raises(Refused, match="3"):
        client.submit(Command(["true"], nodes=3))
    with pytest.raises(InvalidRequest, match="cannot be a gang"):
        Executor(client=client, gang=2)


def test_gang_is_not_starved_by_small_jobs_and_idle_slots_show_as_reserved(shared, gates):
    client, ganged = shared.client(), gates.beside("gang")
    small = [gates.beside(str(number)) for number in range(4)]
    for number, each in enumerate(small):
        client.submit(each.command(1, time="1h" if number % 2 else None))
        each.started(1)
    hopeless = client.submit(Command(["true"], gang=5, wait_for_nodes=True))
    gang = client.submit(ganged.gang(gang=4))
    application = gang.status().application

    def reserved():
        nodes = client.nodes()
        return {name for node in nodes for name in node.reserved_for}, sum(n.reserved["cpus"] for n in nodes)

    until(lambda: reserved() == ({application}, 0))
    later = client.submit(gates.command(8))
    small[0].end()
    until(lambda: reserved() == ({application}, 1))
    assert later.why().reason == "reserved"
    assert f"1 CPU for {application}" in shared.cli("nodes").stdout
    assert gang.status().allocations == []

    for each in small:
        each.end()
    ganged.started(4)
    assert gates.starts() == []
    assert hopeless.why().reason == "no-matching-node"
    ganged.end()
    gates.end()
    later.wait(30)


def test_gangs_that_cannot_both_fit_take_turns_even_when_a_node_is_lost(cluster, gates):
    client = cluster.start(taskmanagers=3).client()
    both = [gates.beside("one"), gates.beside("two")]
    jobs = [client.submit(each.gang(gang=4, grace=1)) for each in both]

    def holding():
        held = Counter({job.id: len(job.allocations) for job in client.jobs(ended=0)})
        assert len(+held) <= 1, "both gangs hold a part"
        return +held

    def running(count):
        return until(lambda: holding() and [each for each in both if len(each.starts()) == count])[0]

    first = running(4)
    lost = first.starts()[0][2]
    cluster.taskmanagers[lost].stop()
    until(lambda: holding() is not None and not any(is_alive(pid) for _, pid, _ in first.starts()[:4]))
    cluster.taskmanagers[lost].start()
    for each in both:
        each.end()
    until(lambda: holding() is not None and not client.jobs(ended=0))

    assert [job.wait(0).tasks for job in jobs] == [{"FINISHED": 4}] * 2
    assert sorted(each.indexes() for each in both) == [[0, 0, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3]]
    cluster.assert_settled()


def test_running_gang_outlives_the_jobmanager_and_still_fails_as_one(cluster, gates):
    client = cluster.start(taskmanagers=2).client()
    job = client.submit(gates.gang(gang=3))
    members = gates.started(3)
    waiting = client.submit(Command(["true"], gang=4))

    cluster.jobmanager.kill()
    cluster.jobmanager.start()
    cluster.await_nodes("node1", "node2")
    until(lambda: job.status().tasks == {"RUNNING": 3})
    assert all(is_alive(pid) for _, pid, _ in members)
    gates.end(2, fail=True)

    with pytest.raises(JobFailed, match=r"(rank|task) 2\b.*exit code 3"):
        job.wait(30)
    assert gates.indexes() == [0, 1, 2]
    waiting.wait(30)
    cluster.assert_settled()
