"""A queue gets its guarantee back: from the fewest tasks, which are warned, told why, and run again."""

import signal
import sys

import pytest

from slotyard import CallFailed, Command, Executor, JobFailed
from tests.cluster import Cluster
from tests.queues import queue, usage, write_queues
from tests.support import is_alive, lines_of, until

# It notes the job's signal, and then lingers until it is let go or killed.
LINGER = """
import os, pathlib, signal, sys, time
directory = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGUSR1, lambda *_: (directory / "signalled").touch())
with open(directory / "starts", "a") as starts:
    starts.write("0 %d %s\\n" % (os.getpid(), os.environ["SLOTYARD_NODE"]))
while not (directory / "end.all").exists():
    time.sleep(0.02)
"""


def start(cluster):
    """One node of 8 CPUs. Queue a is guaranteed 3 of them, and queue b 5."""
    file = write_queues(cluster.directory / "queues.yaml", queue("a", 3), queue("b", 5))
    return cluster.start(slots=8, jobmanager_flags=("--queues", file))


@pytest.fixture(scope="module")
def _teams(tmp_path_factory):
    running = Cluster(tmp_path_factory.mktemp("teams"))
    try:
        yield start(running)
    finally:
        running.close()


@pytest.fixture
def teams(_teams):
    yield _teams
    _teams.settle()
    with _teams.client() as client:
        assert usage(client) == usage(client, "pending") == {}


def lingering(gates, **options):
    return Command([sys.executable, "-c", LINGER, gates.directory], queue="a", signal="USR1", **options)


def test_one_eviction_with_signal_and_grace_and_then_it_settles(teams, gates):
    client, small, large = teams.client(), gates.beside("small"), gates.beside("large")
    victim = client.submit(lingering(gates, cpus=4, grace="1s"))
    client.submit(small.command(1, queue="b"))
    ((_, pid, _),) = gates.started(1)
    small.started(1)
    assert usage(client, "borrowed") == {"root.a": 1}

    claimant = client.submit(large.command(1, queue="b", cpus=4))
    large.started(1)

    assert (gates.directory / "signalled").exists()
    assert not is_alive(pid)
    (task,) = victim.tasks()
    assert (task.state, task.reason) == ("SCHEDULED", "preempted")
    assert "root.b" in task.message
    assert "root.b" in teams.cli("status", victim.id).stdout
    assert "root.b" in teams.cli("logs", victim.id, "--attempt", 0).stdout
    assert usage(client) == {"root": 5, "root.b": 5}

    large.end()
    gates.end()
    assert claimant.wait(30).preemptions == 0
    assert victim.wait(30).preemptions == 1
    assert (len(gates.starts()), len(small.starts())) == (2, 1)


def test_one_slot_costs_one_task_and_a_hopeless_request_costs_none(teams, gates):
    client, claim = teams.client(), gates.beside("claim")
    array = client.submit(gates.command(8, queue="a"))
    tasks = gates.started(8)
    hopeless = [
        client.submit(Command(["true"], queue="b", cpus=9, wait_for_nodes=True)),
        client.submit(Command(["true"], queue="b", resources={"licence": 1}, wait_for_nodes=True)),
    ]

    # Its delay ends after theirs, so they have had their turn when it starts.
    claimant = client.submit(claim.command(1, queue="b"))
    claim.started(1)

    assert sum(is_alive(pid) for _, pid, _ in tasks) == 7
    assert [job.why().reason for job in hopeless] == ["no-matching-node"] * 2
    claim.end()
    claimant.wait(30)
    gates.started(9)
    gates.end()
    assert array.wait(30).preemptions == 1


def test_preemption_leaves_the_retries_and_run_says_that_it_happened(teams, gates):
    script = f"""echo $SLOTYARD_ATTEMPT >> {gates.directory}/attempts
    case $SLOTYARD_ATTEMPT in 0) exec sleep 100;; 1) exit 1;; esac"""
    runner = teams.spawn_cli("run", "--queue", "a", "--cpus", 8, "--retries", 1, "--", "sh", "-c", script)
    until(lambda: lines_of(gates.directory / "attempts"))

    teams.client().submit(gates.command(1, queue="b"))
    notice = next(line for line in runner.stderr if b"preempted" in line)
    gates.end()

    assert b"root.b" in notice
    assert runner.wait(30) == 0
    assert lines_of(gates.directory / "attempts") == ["0", "1", "2"]
    runner.communicate()


def test_task_that_may_not_start_twice_fails_as_preempted(teams, gates):
    client = teams.client()
    victim = client.submit(gates.command(1, queue="a", cpus=8, no_requeue=True))
    gates.started(1)

    client.submit(Command(["true"], queue="b")).wait(30)

    with pytest.raises(JobFailed, match=r"root\.b"):
        victim.wait(30)
    assert [task.reason for task in victim.tasks()] == ["preempted"]
    assert gates.indexes() == [0]


@pytest.mark.parametrize("no_requeue", [False, True])
def test_preempted_call_runs_again_unless_it_may_not(teams, gates, no_requeue):
    client = teams.client()
    with Executor(client=client, queue="a", cpus=8, no_requeue=no_requeue) as pool:
        future = pool.submit(gates.function(), 3)
        gates.started(1)
        client.submit(Command(["true"], queue="b")).wait(30)
        gates.end()

        if no_requeue:
            with pytest.raises(CallFailed, match=r"root\.b") as failure:
                future.result(30)
            assert failure.value.reason == "preempted"
        else:
            assert future.result(30) == 9
        assert len(gates.starts()) == (1 if no_requeue else 2)
        assert pool.submit(abs, -1).result(30) == 1


def test_preempted_gang_stops_whole_and_starts_again_whole(teams, gates):
    client, claim = teams.client(), gates.beside("claim")
    gang = client.submit(gates.gang(gang=4, cpus=2, queue="a"))
    members = gates.started(4)

    client.submit(claim.command(1, queue="b"))
    claim.started(1)
    until(lambda: not gang.status().allocations)

    assert not any(is_alive(pid) for _, pid, _ in members)
    assert "root.b" in gang.status().last_preemption
    claim.end()
    gates.started(8)
    gates.end()
    gang.wait(30)
    assert gates.indexes() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("ends", ["during the outage", "afterwards"])
def test_jobmanager_is_killed_while_the_victim_has_its_grace(cluster, gates, ends):
    client, claim = start(cluster).client(), gates.beside("claim")
    victim = client.submit(lingering(gates, cpus=8, grace="1h"))
    ((_, pid, _),) = gates.started(1)
    claimant = client.submit(claim.command(1, queue="b"))
    until((gates.directory / "signalled").exists)

    cluster.jobmanager.signal(signal.SIGKILL)
    cluster.jobmanager.process.wait()
    if ends == "during the outage":
        gates.end()
        until(lambda: not is_alive(pid))
    cluster.jobmanager.start()
    cluster.await_nodes("node1")
    if ends == "afterwards":
        assert usage(client) == {"root": 8, "root.a": 8}
        assert claim.starts() == []
        gates.end()
    claim.end()

    claimant.wait(30)
    assert victim.wait(30).preemptions >= 1
    assert len(gates.starts()) >= 2
    cluster.assert_settled()
    assert usage(client) == usage(client, "pending") == {}
