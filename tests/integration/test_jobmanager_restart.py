"""Tasks outlive the JobManager, and nothing that it acknowledged is lost."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from slotyard import Command, Executor, JobFailed, NotFound
from tests.support import is_alive, lines_of, until


def test_running_tasks_are_adopted_and_outcomes_from_the_outage_are_recorded(cluster, gates):
    client = cluster.start(taskmanagers=2).client()
    job = client.submit(gates.command(24, key="nightly"))
    running = gates.started(4)
    waiter = cluster.spawn_cli("logs", job.id, "--follow")
    gates.end(running[0][0])
    first_line = waiter.stdout.readline()
    running = gates.started(5)[1:]
    access = cluster.access.read_text()

    cluster.jobmanager.kill()
    gates.end(running[0][0])
    gates.end(running[1][0], fail=True)
    until(lambda: not is_alive(running[0][1]) and not is_alive(running[1][1]))
    cluster.jobmanager.start()
    cluster.await_nodes("node1", "node2")

    assert cluster.access.read_text() == access
    gates.started(7)
    assert all(is_alive(pid) for _, pid, _ in running[2:])
    assert client.submit(gates.command(24, key="nightly")).id == job.id
    gates.end()
    with pytest.raises(JobFailed) as failure:
        job.wait(60)
    assert gates.indexes() == list(range(24))
    assert {task.index: task.exit_code for task in job.tasks()} == dict.fromkeys(range(24), 0) | {
        running[1][0]: 3
    }
    assert failure.value.status.failures[0].stderr == "it went wrong\n"
    followed = (first_line + waiter.stdout.read()).decode().splitlines()
    assert sorted(followed) == sorted(["it went wrong", *(f"task {index} ends" for index in range(24))])
    assert waiter.wait() == 0
    assert client.submit(Command(["true"])).id == job.id + 1
    cluster.assert_settled()


def test_wait_and_run_carry_on(cluster, gates):
    client = cluster.start(slots=3).client()
    job = client.submit(gates.command(1))
    script = f"echo before; until [ -e {gates.directory}/end.all ]; do sleep 0.05; done; echo after; exit 7"
    runner = cluster.spawn_cli("run", "--", "sh", "-c", script)
    failed = client.submit(Command(["false"]))
    waiter = cluster.spawn_cli("wait", failed.id, job.id)
    assert runner.stdout.readline() == b"before\n"
    assert b"exit code 1" in waiter.stderr.readline()

    cluster.jobmanager.kill()
    assert b"lost the JobManager" in waiter.stderr.readline()
    cluster.jobmanager.start()
    gates.end()
    assert waiter.wait(60) == 1
    assert job.status().state == "FINISHED"
    assert runner.communicate(timeout=60)[0] == b"after\n"
    assert runner.returncode == 7


def test_second_jobmanager_on_the_directory_refuses_to_start(cluster):
    first = cluster.start_jobmanager()
    refusal = cluster.cli("jobmanager", "--state-dir", first.state_dir, status=1).stderr
    assert f"another JobManager (process {first.pid})" in refusal
    assert cluster.client().jobs() == []


def test_half_written_last_record_does_not_block_start_up(cluster):
    client = cluster.start(taskmanagers=0).client()
    kept, torn = client.submit(Command(["true"])), client.submit(Command(["true"]))
    cluster.jobmanager.kill()
    log = cluster.jobmanager.state_dir / "journal.sqlite-wal"
    os.truncate(log, log.stat().st_size - 1000)

    cluster.jobmanager.start()
    cluster.start_taskmanager("node1")
    assert kept.wait(30).state == "FINISHED"
    with pytest.raises(NotFound):
        torn.status()


@pytest.mark.parametrize("options", [{}, {"no_requeue": True}])
def test_short_tasks_each_run_once_through_repeated_kills(cluster, tmp_path, options):
    client = cluster.start(taskmanagers=2, slots=1).client()
    count, starts = 300 if options else 1500, tmp_path / "starts"
    job = client.submit(Command(["sh", "-c", f"echo {{index}} >> {starts}"], array=range(count), **options))
    for part in (1, 2, 3):
        until(lambda part=part: len(lines_of(starts)) >= part * count // 5)
        cluster.jobmanager.kill()
        cluster.jobmanager.start()
    assert job.wait(90).tasks == {"FINISHED": count}
    assert sorted(map(int, lines_of(starts))) == list(range(count))
    cluster.assert_settled()


def test_cancel_is_carried_out_after_a_restart(cluster, gates):
    client = cluster.start().client()
    job = client.submit(gates.command(10))
    running = gates.started(2)
    node = cluster.taskmanagers["node1"]
    node.signal(signal.SIGSTOP)
    job.cancel()
    cluster.jobmanager.kill()
    cluster.jobmanager.start()
    node.signal(signal.SIGCONT)
    with pytest.raises(JobFailed) as failure:
        job.wait(60)
    assert failure.value.status.tasks == {"CANCELED": 10}
    assert not any(is_alive(pid) for _, pid, _ in running)


def test_calls_join_their_attempts_and_results_from_the_outage_arrive(cluster, gates):
    client = cluster.start(taskmanagers=2).client()
    with Executor(client=client) as pool:
        futures = [pool.submit(gates.function(), index) for index in range(12)]
        running = gates.started(4)
        cluster.jobmanager.kill()
        gates.end(running[0][0])
        until((gates.directory / f"ended.{running[0][0]}").exists)
        futures.append(pool.submit(gates.function(), 12))
        cluster.jobmanager.start()

        assert futures[running[0][0]].result(60) == running[0][0] ** 2
        assert all(is_alive(pid) for _, pid, _ in running[1:])
        gates.end()
        assert [future.result(60) for future in futures] == [index**2 for index in range(13)]
    assert gates.indexes() == list(range(13))
    assert pool.job.status().tasks == {"FINISHED": 13}
    cluster.assert_settled()


def test_quick_calls_each_run_once_through_repeated_kills(cluster, tmp_path):
    starts = tmp_path / "starts"

    def call(index):
        with open(starts, "a") as file:
            file.write(f"{index}\n")
        time.sleep(0.0005)
        return os.urandom(100_000) if index % 500 == 0 else index

    with Executor(client=cluster.start(taskmanagers=2, slots=1).client()) as pool:
        futures = [pool.submit(call, index) for index in range(6000)]
        for part in (1000, 2500, 4000):
            futures[part + 1].result(60)
            cluster.jobmanager.kill()
            cluster.jobmanager.start()
        results = [future.result(60) for future in futures]
    assert all(
        len(result) == 100_000 if index % 500 == 0 else result == index
        for index, result in enumerate(results)
    )
    assert Counter(map(int, lines_of(starts))) == Counter(range(6000))


def test_old_jobs_leave_the_history_with_their_logs_but_keep_their_keys(cluster):
    client = cluster.start(jobmanager_flags=["--history", "2"]).client()
    jobs = []
    for number in range(4):
        jobs.append(client.submit(Command(["echo", "hello"], key=f"key{number}")))
        jobs[-1].wait(30)
    kept = [job.id for job in jobs[2:]]
    until(lambda: [job.id for job in client.jobs()] == kept)
    stored = cluster.taskmanagers["node1"].state_dir.joinpath("jobs")
    until(lambda: sorted(int(path.name) for path in stored.glob("*/*")) == kept)

    with pytest.raises(NotFound, match="left the history"):
        jobs[0].status()
    assert jobs[3].logs() == "hello\n"
    assert client.submit(Command(["echo", "hello"], key="key0")).id == jobs[0].id


def test_cancelling_a_task_that_finished_during_the_outage_keeps_its_result(cluster, gates):
    job = cluster.start().client().submit(gates.command(1))
    ((_, pid, _),) = gates.started(1)
    cluster.jobmanager.kill()
    gates.end()
    until(lambda: not is_alive(pid))
    node = cluster.taskmanagers["node1"]
    node.signal(signal.SIGSTOP)
    cluster.jobmanager.start()
    cluster.await_nodes()

    with ThreadPoolExecutor() as threads:
        cancel = threads.submit(cluster.client().job(job.id).cancel, 0)
        assert not wait([cancel], timeout=0.5).done
        node.signal(signal.SIGCONT)
    assert job.wait(30).tasks == {"FINISHED": 1}
