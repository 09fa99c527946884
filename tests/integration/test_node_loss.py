"""Registration, and what becomes of tasks when their node goes silent, dies or leaves."""

import signal
import time

import pytest

from slotyard import CallFailed, Command, Executor, JobFailed
from tests.integration.gates import Gates
from tests.support import is_alive, until

QUICK = ["--heartbeat-timeout", "2s"]


def states(client):
    return {node.name: node.state for node in client.nodes()}


def test_taskmanager_started_first_keeps_trying_and_its_arrival_wakes_waiting_jobs(cluster):
    early = cluster.start_taskmanager("early", "--slots", "3", "--memory", "1Gi", wait=False)
    until(lambda: early.events("jobmanager_unreachable"))
    cluster.start_jobmanager()
    cluster.await_nodes("early")
    client = cluster.client()
    (node,) = client.nodes()
    assert (node.slots, node.free_slots, node.capacity["memory"]) == (3, 3, 1 << 30)
    assert node.hardware.cpu_cores > 0

    job = client.submit(Command(["true"], cpus=4, wait_for_nodes=True))
    assert job.why().reason == "no-matching-node"
    cluster.start_taskmanager("late", "--slots", "4")
    job.wait(30)
    assert job.tasks()[0].node == "late"


def test_second_process_of_one_name_is_refused_until_the_first_has_gone(cluster):
    client = cluster.start().client()
    twin = cluster.start_taskmanager("twin", "--name", "node1", "--slots", "5", wait=False)
    assert "another TaskManager named node1" in until(lambda: twin.events("registration_refused"))[0]["cause"]
    assert [node.slots for node in client.nodes()] == [2]

    cluster.taskmanagers["node1"].kill()
    until(lambda: [(node.slots, node.state) for node in client.nodes()] == [(5, "ALIVE")])


def test_work_of_a_killed_node_moves_at_no_cost_in_retries_unless_it_must_not_start_twice(cluster, tmp_path):
    client = cluster.start(slots=4).client()
    gates = [Gates(tmp_path / name) for name in "abcd"]
    for gate in gates:
        gate.directory.mkdir()
    moved, once = (
        client.submit(gates[0].command(1)),
        client.submit(gates[1].command(2, throttle=1, no_requeue=True)),
    )
    with Executor(client=client) as pool, Executor(1, client=client, no_requeue=True) as strict:
        moved_call = pool.submit(gates[2].function(), 3)
        lost_call, next_call = (strict.submit(gates[3].function(), index) for index in (4, 5))
        pids = [gate.started(1)[0][1] for gate in gates]
        cluster.start_taskmanager("node2", "--slots", "4")

        cluster.taskmanagers["node1"].kill()
        until(lambda: not any(map(is_alive, pids)))
        for gate in gates:
            gate.end()
        assert (moved_call.result(60), next_call.result(60)) == (9, 25)
        with pytest.raises(CallFailed, match="node node1 was lost") as failure:
            lost_call.result()
        assert failure.value.reason == "node-lost"
    moved.wait(30)
    assert [(task.attempt, task.node) for task in moved.tasks()] == [(1, "node2")]
    with pytest.raises(JobFailed):
        once.wait(30)
    assert [(task.state, task.reason) for task in once.tasks()] == [
        ("FAILED", "node-lost"),
        ("FINISHED", None),
    ]
    assert [gate.indexes() for gate in gates] == [[0, 0], [0, 1], [3, 3], [4, 5]]
    assert states(client) == {"node1": "DEAD", "node2": "ALIVE"}
    cluster.assert_settled()


def test_silent_node_is_declared_dead_and_ends_its_stale_task_before_it_returns(cluster, gates):
    client = cluster.start(slots=1, jobmanager_flags=QUICK).client()
    job = client.submit(gates.command(1))
    ((_, stale, _),) = gates.started(1)
    cluster.start_taskmanager("node2", "--slots", "1")

    cluster.taskmanagers["node1"].signal(signal.SIGSTOP)
    assert gates.started(2)[1][2] == "node2"
    assert "no heartbeat" in client.nodes()[0].warnings[0]
    assert is_alive(stale)

    cluster.taskmanagers["node1"].signal(signal.SIGCONT)
    cluster.await_nodes("node1")
    assert not is_alive(stale)
    gates.end()
    assert job.wait(30).tasks == {"FINISHED": 1}
    cluster.assert_settled()


def test_stopped_taskmanager_hands_its_tasks_back(cluster, gates):
    client = cluster.start().client()
    job = client.submit(gates.command(4))
    running = gates.started(2)
    assert cluster.taskmanagers["node1"].stop() == 0
    assert not any(is_alive(pid) for _, pid, _ in running)
    assert states(client) == {"node1": "DEAD"}
    assert job.why().reason == "no-nodes"

    gates.end()
    cluster.taskmanagers["node1"].start()
    job.wait(30)
    assert [task.attempt for task in job.tasks()] == [1, 1, 0, 0]


def test_taskmanager_that_is_stopping_is_granted_nothing(cluster, gates):
    client, slow = cluster.start(slots=3).client(), gates.beside("slow")
    script = 'trap "" TERM; touch "$0/ready"; until [ -e "$0/end.all" ]; do sleep 0.05; done'
    client.submit(Command(["sh", "-c", script, slow.directory]))
    until((slow.directory / "ready").exists)
    cluster.start_taskmanager("node2", "--slots", 2)
    cluster.taskmanagers["node1"].signal(signal.SIGTERM)
    until(lambda: states(client)["node1"] == "STOPPING")

    gang = client.submit(gates.gang(gang=3))
    assert "node node1 is set aside: its TaskManager is stopping" in gang.why().message
    slow.end()
    gates.end()
    assert cluster.taskmanagers["node1"].process.wait(20) == 0
    cluster.taskmanagers["node1"].start()
    gang.wait(30)
    assert gates.indexes() == [0, 1, 2]


def test_paused_jobmanager_declares_nobody_dead(cluster, gates):
    client = cluster.start(taskmanagers=2, jobmanager_flags=QUICK).client()
    job = client.submit(gates.command(2))
    with Executor(client=client) as pool:
        future = pool.submit(gates.function(), 7)
        gates.started(3)
        cluster.jobmanager.signal(signal.SIGSTOP)
        time.sleep(10)  # The pause is the fault under test.
        cluster.jobmanager.signal(signal.SIGCONT)
        gates.end()
        assert future.result(60) == 49
    job.wait(60)
    assert gates.indexes() == [0, 1, 7]
    assert cluster.jobmanager.events("node_lost") == []
    cluster.assert_settled()


def test_output_on_a_node_that_is_down_is_an_error_and_a_follower_gets_it_when_the_node_is_back(cluster):
    client = cluster.start().client()
    job = client.submit(Command(["echo", "line {index}"], array=range(3)))
    job.wait(30)
    cluster.taskmanagers["node1"].stop()

    done = cluster.cli("logs", job.id, status=1)
    assert "the output of 3 tasks (0, 1, 2) is missing" in done.stderr
    follower = cluster.spawn_cli("logs", job.id, "--follow")
    cluster.start_taskmanager("node2", "--slots", "1")
    assert "node1 could run it, but is down" in cluster.cli("submit", "--cpus", "2", "true", status=1).stderr
    cluster.taskmanagers["node1"].start()
    assert sorted(follower.communicate(timeout=60)[0].splitlines()) == [b"line 0", b"line 1", b"line 2"]
    assert follower.returncode == 0


def test_run_marks_a_task_that_starts_again_and_owes_nothing_for_the_lost_attempt(cluster):
    cluster.start(slots=1)
    runner = cluster.spawn_cli(
        "run", "sh", "-c", "echo $SLOTYARD_NODE; [ $SLOTYARD_ATTEMPT = 1 ] || sleep 600"
    )
    assert runner.stdout.readline() == b"node1\n"
    cluster.start_taskmanager("node2")
    cluster.taskmanagers["node1"].stop()
    output, errors = runner.communicate(timeout=60)
    assert (output, runner.returncode) == (b"node2\n", 0)
    assert b"task 0 runs again, as attempt 1" in errors
