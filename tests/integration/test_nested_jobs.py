"""Tasks that wait for jobs of their own finish or get an error, and never hang."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import grpc
import pytest

from slotyard import AsyncClient, Client, Command, Executor, Refused, WaitTimeout
from slotyard.client import session_of
from slotyard.nesting import own_waiter
from slotyard.wire.v1 import jobs_pb2 as pb
from tests.support import until


def with_executor(access, **options):
    with Client(access) as client, Executor(client=client, **options) as pool:
        return pool.submit(abs, -1).result()


def with_client(access, **options):
    with Client(access) as client:
        client.submit(Command(["true"], **options)).wait()


def with_async_client(access, **options):
    async def main():
        async with AsyncClient(access) as client:
            await (await client.submit(Command(["true"], **options))).wait()

    asyncio.run(main())


def with_run(access, resources):
    flags = ["--access", access, *(f"--resource={name}={count}" for name, count in resources.items())]
    done = subprocess.run([sys.executable, "-m", "slotyard_cli", "run", *flags, "true"], capture_output=True)
    raise ChildProcessError(f"exit {done.returncode}: {done.stderr.decode()}")


def once_all_run(directory, number, access):
    (directory / f"parent.{number}").touch()
    while len(list(directory.glob("parent.*"))) < 4:
        time.sleep(0.02)
    return with_executor(access)


def test_when_every_slot_waits_for_a_child_one_is_told_and_that_lets_others_finish(shared, tmp_path):
    with Executor(client=shared.client()) as pool:
        futures = [pool.submit(once_all_run, tmp_path, number, shared.access) for number in range(4)]
        errors = [error for future in futures if (error := future.exception(60))]

    assert 1 <= len(errors) < 4
    for error in errors:
        assert isinstance(error, BrokenExecutor)
        assert "deadlock" in str(error)
        assert "this task and 3 more" in str(error)


def test_each_kind_of_waiter_is_told_when_its_own_task_holds_what_the_child_needs(cluster):
    waiters = [with_client, with_async_client, with_run]
    flags = [f"--resource={waiter.__name__}=1" for waiter in waiters]
    client = cluster.start(slots=8, taskmanager_flags=flags).client()
    bystander = client.submit(Command(["sleep", "600"]))

    futures = []
    for waiter in waiters:
        pool = Executor(client=client, resources={waiter.__name__: 1})
        futures.append(pool.submit(waiter, cluster.access, resources={waiter.__name__: 1}))
        pool.shutdown(wait=False)
    errors = [future.exception(60) for future in futures]

    assert [type(error) for error in errors] == [Refused, Refused, ChildProcessError]
    assert all("deadlock: job" in str(error) for error in errors)
    assert str(errors[2]).startswith("exit 1: ")
    bystander.cancel()
    cluster.assert_settled()


def test_of_many_calls_only_one_that_waits_without_a_limit_is_refused(shared, monkeypatch):
    client = shared.client()
    parent = client.submit(Command(["sleep", "600"], resources={"licence": 1}))
    (slot,) = until(lambda: parent.status().allocations)
    child, session = client.submit(Command(["true"], resources={"licence": 1})), session_of(client)
    for name, value in {"JOB_ID": parent.id, "SLOT": slot.id, "NODE": slot.node}.items():
        monkeypatch.setenv(f"SLOTYARD_{name}", str(value))
    request = pb.GetJobRequest(id=child.id, waiter=own_waiter())

    # The newest is refused first, so each of the later calls would be, if it counted.
    unbounded = session.jobs.WatchJob(request, metadata=session.metadata)
    next(unbounded)
    with_deadline = session.jobs.WaitJob.future(request, metadata=session.metadata, timeout=600)
    monkeypatch.setenv("SLOTYARD_JOURNAL_ID", "another")
    request = pb.GetJobRequest(id=child.id, waiter=own_waiter())
    from_another_cluster = session.jobs.WaitJob.future(request, metadata=session.metadata)
    monkeypatch.delenv("SLOTYARD_JOURNAL_ID")
    with ThreadPoolExecutor() as threads:
        with_timeout = threads.submit(child.wait, 600)
        try:
            with pytest.raises(grpc.RpcError, match="deadlock: job"):
                list(unbounded)
            with pytest.raises(WaitTimeout):
                child.wait(1)
        finally:
            parent.cancel()

        assert with_timeout.result().state == "FINISHED"
        assert from_another_cluster.result().state == pb.JOB_STATE_FINISHED
        assert with_deadline.result().state == pb.JOB_STATE_FINISHED
