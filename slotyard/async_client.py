"""The Client and its jobs for asyncio.

Short calls run in a thread. A wait takes none, so that thousands can be open at once.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Self

import grpc

from slotyard import status_reading
from slotyard.accounting import Moment, UsageRow
from slotyard.client import (
    LAST_LOOK_SECONDS,
    Client,
    Job,
    last_look,
    nodes_patiently,
    noting_savepoint,
    require_finished,
    resize_progress,
    seems_ended,
    send_resize,
    session_of,
    take_savepoint,
    time_left,
    wait_request,
)
from slotyard.command import Command
from slotyard.errors import WaitTimeout
from slotyard.maintenance import drain_waits_for, next_look
from slotyard.options import Duration, PathLike
from slotyard.resizing import pauses, require_granted, resize_request
from slotyard.status import (
    Allocation,
    ApplicationStatus,
    Explanation,
    JobStatus,
    NodeStatus,
    QueueStatus,
    TaskStatus,
)
from slotyard.wire.session import RETRY_SECONDS, Session
from slotyard.wire.v1 import jobs_pb2 as pb

if TYPE_CHECKING:
    from slotyard.flow.flow import Flow
    from slotyard.job_file import JobFile


class AsyncClient:
    """`Client`, with each method a coroutine."""

    def __init__(
        self, access: PathLike | None = None, *, address: str | None = None, reconnect_timeout: Duration = 120
    ) -> None:
        self._client = Client(access, address=address, reconnect_timeout=reconnect_timeout)
        self._session = session_of(self._client)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def submit(self, work: "Command | JobFile | Flow") -> "AsyncJob":
        return AsyncJob(self._session, await asyncio.to_thread(self._client.submit, work))

    async def job(self, id: int) -> "AsyncJob":
        return AsyncJob(self._session, await asyncio.to_thread(self._client.job, id))

    async def jobs(
        self, *, ended: int = 100, user: str | None = None, queue: str | None = None
    ) -> list[JobStatus]:
        return await asyncio.to_thread(self._client.jobs, ended=ended, user=user, queue=queue)

    async def nodes(self) -> list[NodeStatus]:
        return await asyncio.to_thread(self._client.nodes)

    async def drain(
        self, node: str, reason: str | None = None, *, wait: bool = False, timeout: float | None = None
    ) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        await asyncio.to_thread(self._client.drain, node, reason)
        while wait:
            nodes = await asyncio.to_thread(nodes_patiently, self._client)
            if not (waits_for := drain_waits_for(node, nodes)):
                return
            await asyncio.sleep(next_look(node, waits_for, deadline))

    async def resume(self, node: str) -> None:
        await asyncio.to_thread(self._client.resume, node)

    async def queues(self) -> list[QueueStatus]:
        return await asyncio.to_thread(self._client.queues)

    async def usage(
        self,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        user: str | None = None,
        queue: str | None = None,
        by: str | Iterable[str] = ("queue", "user"),
    ) -> list[UsageRow]:
        return await asyncio.to_thread(
            self._client.usage, since=since, until=until, user=user, queue=queue, by=by
        )

    async def apps(self) -> list[ApplicationStatus]:
        return await asyncio.to_thread(self._client.apps)


class AsyncJob:
    """`Job`, with each method a coroutine."""

    def __init__(self, session: Session, job: Job) -> None:
        self.id = job.id
        self._session = session
        self._job = job

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    async def status(self) -> JobStatus:
        return await asyncio.to_thread(self._job.status)

    async def wait(self, timeout: float | None = None) -> JobStatus:
        request = wait_request(self.id, timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(time_left(None if timeout is None else time.monotonic() + timeout)):
                return require_finished(await self._ended(request))
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_LOOK_SECONDS):
                if seems_ended(await _done(last_look(self._session, self.id))):
                    return require_finished(await self._ended(request))
        raise WaitTimeout(f"job {self.id} has not ended after {timeout:g} s")

    async def tasks(self) -> list[TaskStatus]:
        return await asyncio.to_thread(self._job.tasks)

    async def logs(
        self, task: int | str | None = None, *, attempt: int | None = None, tail: int | None = None
    ) -> str:
        return await asyncio.to_thread(self._job.logs, task, attempt=attempt, tail=tail)

    async def why(self) -> Explanation:
        return await asyncio.to_thread(self._job.why)

    async def cancel(self, task: int | str | None = None) -> None:
        await asyncio.to_thread(self._job.cancel, task)

    async def hold(self, reason: str | None = None) -> None:
        await asyncio.to_thread(self._job.hold, reason)

    async def release(self) -> None:
        await asyncio.to_thread(self._job.release)

    async def retry(self, *, memory: int | str | None = None, time: Duration | None = None) -> "AsyncJob":
        return AsyncJob(self._session, await asyncio.to_thread(self._job.retry, memory=memory, time=time))

    async def resize(
        self,
        *,
        cpus: float | str | None = None,
        memory: int | str | None = None,
        factor: float | None = None,
        parallelism: int | None = None,
        time: Duration | None = None,
        step: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> list[Allocation]:
        request = resize_request(cpus, memory, factor, parallelism, time, step)
        progress = await asyncio.to_thread(send_resize, self._job, request)
        if not wait:
            return progress.allocations
        for pause in pauses(timeout):
            if progress.settled:
                break
            await asyncio.sleep(pause)
            progress = await asyncio.to_thread(resize_progress, self._job, request)
        return require_granted(self.id, progress, request)

    async def savepoint(self, directory: PathLike, *, stop: bool = False) -> str:
        path = await asyncio.to_thread(take_savepoint, self._job, directory, stop)
        if stop:
            with noting_savepoint(path):
                await self.wait()
        return path

    async def _ended(self, request: pb.GetJobRequest) -> JobStatus:
        outage = self._session.outage(long=True)
        while True:
            try:
                call = self._session.jobs.WaitJob.future(request, metadata=self._session.metadata)
                return status_reading.job_from_wire((await _done(call)).result())
            except grpc.RpcError as failure:
                outage.endure(failure)
                await asyncio.sleep(RETRY_SECONDS)


async def _done(call: "grpc.Future[pb.JobStatus]") -> "grpc.Future[pb.JobStatus]":
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def on_done(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(done.set)

    call.add_done_callback(on_done)
    try:
        await done.wait()
        return call
    finally:
        call.cancel()
