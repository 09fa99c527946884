"""Resizes as a user asks for them: what is shown, what waits, and what is refused."""

import asyncio
import json
import sys

import pytest

from slotyard import AsyncClient, CallFailed, Command, Executor, JobFailed, Refused, WaitTimeout
from tests.support import is_alive, until

MI = 2**20
SSD = {"disk": "ssd"}


def sizes(job, field="granted"):
    return [
        (getattr(each, field)["cpus"], getattr(each, field)["memory"]) for each in job.status().allocations
    ]


def test_less_parallelism_lets_a_waiting_job_in_and_outlasts_the_jobmanager(cluster, gates):
    client, others = cluster.start(slots=8).client(), gates.beside("b")
    array = client.submit(gates.command(16))
    pids = {index: pid for index, pid, _ in gates.started(8)}
    gang = client.submit(others.gang(gang=4))

    assert "4 slots are surplus" in cluster.cli("resize", array.id, "--parallelism", 4).stderr
    cluster.jobmanager.kill()
    cluster.jobmanager.start()
    cluster.await_nodes("node1")
    assert "8 held, parallelism 4" in cluster.cli("status", array.id).stdout
    assert all(map(is_alive, pids.values())) and not others.starts()

    ending, staying = list(pids)[:4], list(pids)[4:]
    for index in ending:
        gates.end(index)
    others.started(4)
    others.end()
    gang.wait(30)
    assert len(array.resize(parallelism=4, wait=True, timeout=30)) == 4
    assert len(gates.starts()) == 8

    array.resize(parallelism=8)
    gates.started(12)
    assert all(is_alive(pids[index]) for index in staying)
    gates.end()
    array.wait(30)
    assert gates.indexes() == list(range(16))


def test_a_timeout_ends_the_wait_and_not_the_resize(cluster, gates):
    client, others = cluster.start(slots=2).client(), gates.beside("b")
    job, _ = client.submit(gates.command(1)), client.submit(others.command(1))
    gates.started(1), others.started(1)

    assert "use --time" in cluster.cli("resize", job.id, "--cpus", 2, "--timeout", 1, status=2).stderr
    gave_up = cluster.cli("resize", job.id, "--cpus", 2, "--wait", "--timeout", "100ms", status=1)

    assert "carries on" in gave_up.stderr
    others.end()
    until(lambda: sizes(job) == [(2, 0)])


def test_growth_that_waits_outlasts_the_jobmanager_and_is_applied_once(cluster, gates):
    client, others = cluster.start(slots=2).client(), gates.beside("b")
    job, _ = client.submit(gates.command(1)), client.submit(others.command(1))
    ((_, pid, _),), _ = gates.started(1), others.started(1)

    with cluster.spawn_cli("resize", job.id, "--factor", 2, "--wait", "--json", text=True) as waiting:
        try:
            assert f"waiting for room to grow; see `slotyard why {job.id}`" in waiting.stderr.readline()
            cluster.jobmanager.kill()
            cluster.jobmanager.start()
            cluster.await_nodes("node1")
            assert (sizes(job), sizes(job, "wanted")) == ([(1, 0)], [(2, 0)])
            others.end()
            output, _ = waiting.communicate(timeout=30)
        finally:
            waiting.kill()

    assert waiting.returncode == 0
    assert [each["granted"]["cpus"] for each in json.loads(output)] == [2]
    assert is_alive(pid) and len(gates.starts()) == 1


def test_growth_waits_ahead_of_new_work_and_says_why(shared, gates):
    client, others, later = shared.client(), gates.beside("b"), gates.beside("c")
    job = client.submit(gates.command(1, require=SSD))
    neighbour = client.submit(others.command(1, require=SSD))
    gates.started(1), others.started(1)
    client.submit(later.command(1, require=SSD))

    with pytest.raises(WaitTimeout):
        job.resize(cpus=2, wait=True, timeout=0.05)
    why = job.why()
    assert (why.reason, "node1" in why.message, "CPU" in why.message) == ("no-room", True, True)
    report = shared.cli("status", job.id).stdout
    assert "requested 2 CPUs; granted 1 CPU; wanted 2 CPUs" in report and why.message in report

    neighbour.cancel()
    until(lambda: sizes(job) == [(2, 0)])
    assert (job.why().reason, later.starts()) == ("not-waiting", [])
    job.resize(factor=0.5)
    later.started(1)

    with shared.spawn_cli("resize", job.id, "--cpus", 2, "--wait", text=True) as waiting:
        try:
            assert "waiting for room" in waiting.stderr.readline()
            job.cancel()
            _, error = waiting.communicate(timeout=30)
        finally:
            waiting.kill()
    assert waiting.returncode == 1 and f"job {job.id} was cancelled" in error


def test_size_that_could_never_fit_is_refused_with_the_bound(shared, gates):
    job = shared.client().submit(gates.command(1, memory="64Mi"))
    gates.started(1)

    error = shared.cli("resize", job.id, "--cpus", 0.5, "--memory", "5Gi", status=1).stderr

    assert "5Gi" in error and "4Gi" in error
    assert "GPUs cannot be resized" in shared.cli("resize", job.id, "--gpus", 1, status=2).stderr
    assert sizes(job) == sizes(job, "wanted") == [(1, 64 * MI)]


def test_memory_in_use_is_not_taken_away(shared):
    script = "import time; held = b'x' * (100 << 20); print('full', flush=True); time.sleep(300)"
    job = shared.client().submit(Command([sys.executable, "-c", script], memory="256Mi"))
    until(lambda: job.tasks()[0].state == "RUNNING" and job.logs())

    with pytest.raises(Refused, match=r'(?s)refused to resize.*granted later.*memory="256Mi"'):
        job.resize(memory="32Mi", wait=True, timeout=30)
    error = shared.cli("resize", job.id, "--mem", "40Mi", "--wait", status=1).stderr
    assert "error: node" in error and f"slotyard resize {job.id} --memory 256Mi" in error

    assert (sizes(job), job.tasks()[0].state) == ([(1, 256 * MI)], "RUNNING")
    (allocation,) = job.resize(memory="200Mi", wait=True, timeout=30)
    assert (allocation.granted["memory"], allocation.refusal) == (200 * MI, None)
    said = shared.cli("resize", job.id, "--memory", 0, "--time", "90m", "--wait").stderr
    assert "neither limited nor reserved" in said and "time limit is now 1h30m" in said


def test_multiplier_is_shown_beside_the_request_and_follows_a_resize(shared):
    flags = ("--cpus", 0.5, "--memory", "100Mi", "--multiplier", 2)
    script = "echo $SLOTYARD_CPUS $SLOTYARD_MEMORY; exec sleep 300"
    job = shared.client().job(int(shared.cli("submit", *flags, "--", "sh", "-c", script).stdout))

    assert until(lambda: job.tasks()[0].state == "RUNNING" and job.logs()) == f"1 {200 * MI}\n"
    assert "0.5 CPUs, 100Mi 1 CPU, 200Mi" in " ".join(shared.cli("apps").stdout.split())
    assert "multiplier 2" in " ".join(shared.cli("status", job.id).stdout.split())
    table = shared.cli("resize", f"job-{job.id}", "--factor", 1.5, "--wait").stdout
    assert " ".join(table.split()).endswith("0.75 CPUs, 150Mi 1.5 CPUs, 300Mi")


def test_time_limit_of_a_running_task_is_changed_from_asyncio(shared, gates):
    async def shorten():
        async with AsyncClient(shared.access) as client:
            job = await client.submit(gates.command(1, time="1h"))
            await asyncio.to_thread(gates.started, 1)
            (allocation,) = await job.resize(cpus=0.5, wait=True, timeout=30)
            assert allocation.granted["cpus"] == 0.5
            await job.resize(time="10ms")
            await job.wait(30)

    with pytest.raises(JobFailed) as caught:
        asyncio.run(shorten())
    assert (caught.value.status.failures[0].reason, caught.value.status.time_limit) == ("time-limit", 0.01)


def test_call_that_passes_its_memory_fails_alone_and_fits_after_a_resize(shared):
    def fill(seconds):
        held = b"x" * (200 << 20)
        __import__("time").sleep(seconds)
        return len(held)

    with Executor(1, client=shared.client(), memory="100Mi", scratch=True) as pool:
        error = pool.submit(fill, 60).exception(30)
        assert isinstance(error, CallFailed) and error.reason == "out-of-memory"
        assert str(error).endswith("raise memory=")
        pool.job.resize(memory="400Mi", wait=True, timeout=30)
        assert pool.submit(fill, 0).result(30) == 200 * MI
