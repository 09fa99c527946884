"""Streams a job's logs from the nodes that keep them.

The JobManager pulls a page at a time and only once the client has taken the last, so a reader that stalls
holds up nobody and costs one page.
"""

import asyncio
import math
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Final

import msgspec

from jobmanager.execution.plan import JobId, JobKind, JobPlan
from jobmanager.journal.lineage import earlier_id
from jobmanager.journal.reader import JournalReader, StoredLog
from jobmanager.rpc.job_lookup import find_plan, find_subtask
from jobmanager.rpc.node_links import NodeLinks
from jobmanager.rpc.waits import Wait
from jobmanager.runtime import Runtime
from slotyard import limits
from slotyard.attempt_id import attempt_number
from slotyard.errors import InvalidRequest, NotFound, Refused
from slotyard.states import Reason, TaskState
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import taskmanagers_pb2 as nodes_pb

_LOGS_PER_FETCH: Final = 256
_OWED_KEPT: Final = 5000
_NODE_RETURN_SECONDS: Final = 15
_SHORTEST_POLL: Final = 0.02
_LONGEST_POLL: Final = 0.5


@dataclass(frozen=True, slots=True)
class _Log:
    subtask: int
    number: int
    node: str
    serial: int | None = None
    """None while it is being written."""

    @property
    def key(self) -> str:
        return f"{self.subtask}.{self.number}"


class _Place(msgspec.Struct):
    """How far a reader has got. It is the resume token."""

    began_at: int
    """The last log that was complete when reading began."""
    done: int = 0
    """Every complete log up to this serial number has been sent."""
    tailing: bool = True
    positions: dict[str, int] = {}
    owed: list[_Log] = []
    """Logs whose node was away when their turn came."""
    given_up: int = 0
    """How many more of those there were than are remembered."""


async def read_logs(
    runtime: Runtime, links: NodeLinks, request: pb.ReadLogsRequest, wait: Wait
) -> AsyncIterator[pb.ReadLogsResponse]:
    plan = await find_plan(runtime, request.id)
    if request.tail < 0 or request.attempt < 0:
        raise InvalidRequest("tail and attempt must be 0 or more")
    if plan.label.kind is JobKind.EXECUTOR and request.HasField("task"):
        raise InvalidRequest("an Executor's output is kept by runner, not by call; ask for the whole job's")
    if plan.dataflow and request.HasField("task"):
        raise InvalidRequest("a dataflow's output is kept by runner, not by task; ask for the whole job's")
    if request.resume_token:
        try:
            place = msgspec.json.decode(request.resume_token, type=_Place)
        except msgspec.DecodeError:
            raise InvalidRequest("the resume token is not one that this call gave") from None
    else:
        await runtime.durable()
        place = _Place(await runtime.journal.read(lambda journal: journal.last_log_serial(request.id)))
    if plan.label.retry_of and request.HasField("task"):
        await _refuse_inherited(runtime, request.id, find_subtask(request.id, plan, request.task))
    reader = _Reader(runtime, links, request, plan, place)
    is_empty = True
    for responses in (reader.follow(wait) if request.follow else reader.once(), reader.settle_debts()):
        async for response in responses:
            is_empty = is_empty and not any(chunk.data for chunk in response.chunks)
            yield response
    if is_empty and place.began_at and not request.follow:
        await _refuse_if_restored(runtime, request.id, place.began_at)


async def _refuse_if_restored(runtime: Runtime, job: int, serial: int) -> None:
    if old := await runtime.journal.read(lambda journal: earlier_id(journal, serial)):
        raise NotFound(
            f"job {job} wrote its output before the cluster was restored from a backup\n"
            f"it stays on the job's nodes, in jobs/{old} of their state directories"
        )


async def _refuse_inherited(runtime: Runtime, job: int, subtask: int) -> None:
    ended = await runtime.journal.read(
        lambda journal: journal.latest_attempts(job, range(subtask, subtask + 1))
    )
    if (attempt := ended.get(subtask)) and attempt.state == TaskState.FINISHED and attempt.message:
        raise NotFound(f"the task did not run in job {job}: {attempt.message}, which has its output")


class _Reader:
    def __init__(
        self, runtime: Runtime, links: NodeLinks, request: pb.ReadLogsRequest, plan: JobPlan, place: _Place
    ) -> None:
        self._runtime = runtime
        self._links = links
        self._request = request
        self._job = JobId(request.id)
        self._plan = plan
        self._by_runner = plan.label.kind in (JobKind.EXECUTOR, JobKind.DATAFLOW)
        self._place = place
        self._subtask = find_subtask(request.id, plan, request.task) if request.HasField("task") else None
        if plan.label.kind is JobKind.COMMAND and len(plan.vertices[0].subtasks) == 1:
            self._subtask = 0

    async def once(self) -> AsyncIterator[pb.ReadLogsResponse]:
        """Everything written so far, in the order of the tasks."""
        await self._check_attempt()
        running = self._running()
        await self._runtime.durable()
        left = range(limits.INDEX) if self._subtask is None else range(self._subtask, self._subtask + 1)
        while left:
            stored = await self._stored_by_task(left)
            covered = range(left.start, stored[-1].subtask + 1) if stored else left
            logs = {log.key: log for log in running if log.subtask in covered}
            logs |= {log.key: log for log in self._wanted(stored, running)}
            async for response in self._send(
                sorted(logs.values(), key=lambda log: (log.subtask, log.number))
            ):
                yield response
            left = range(covered.stop, left.stop)

    async def follow(self, wait: Wait) -> AsyncIterator[pb.ReadLogsResponse]:
        """Logs in the order in which they are completed, and between them what running tasks have added."""
        pause = _SHORTEST_POLL
        while True:
            over, running = self._is_over(), self._running()
            await self._runtime.durable()
            stored = await self._stored_by_time()
            logs = self._owed_by_connected_nodes() + self._wanted(stored, running)
            if caught_up := len(stored) < _LOGS_PER_FETCH:
                complete = {log.key for log in logs}
                logs += sorted((log for log in running if log.key not in complete), key=lambda log: log.node)
            pause = min(pause * 1.5, _LONGEST_POLL)
            async for response in self._send(logs):
                pause = _SHORTEST_POLL
                yield response
            if stored:
                self._place.done = stored[-1].serial
            if caught_up:
                if over:
                    return
                wait.check()
                self._place.tailing = False
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._runtime.until(self._job, self._is_over)

    async def settle_debts(self) -> AsyncIterator[pb.ReadLogsResponse]:
        """Output that is missing is an error. A follower first gives its nodes a little time to come back."""
        place = self._place
        place.owed = await self._runtime.journal.read(self._without_lost_attempts)
        deadline = time.monotonic() + _NODE_RETURN_SECONDS
        while self._request.follow and time.monotonic() < deadline and self._may_return(place.owed):
            await asyncio.sleep(_LONGEST_POLL / 2)
            async for response in self._send(self._owed_by_connected_nodes()):
                yield response
        async for response in self._send([log for log in place.owed if self._links.is_departed(log.node)]):
            yield response
        if missing := len(place.owed) + place.given_up:
            what = "runner" if self._by_runner else "task"
            named = (self._name(log) for log in place.owed[:10])
            indexes = ", ".join(f"{step}:{index}" if step else str(index) for step, index in named)
            nodes = ", ".join(sorted({log.node for log in place.owed})[:10])
            cause = (
                f"its node is not answering: {nodes}\n"
                f"once that is back, read it with `slotyard logs {self._job}`"
                if self._may_return(place.owed) or not place.owed
                else f"its worker went before it could be saved: {nodes}\n"
                "to keep all output, write it to shared storage with --output"
            )
            raise Refused(
                f"the output of {missing:,} {what}{'s' * (missing > 1)} ({indexes}{', …' * (missing > 10)}) "
                f"is missing, because {cause}"
            )

    def _may_return(self, logs: Sequence[_Log]) -> bool:
        return not all(self._links.is_departed(log.node) for log in logs)

    def _without_lost_attempts(self, journal: JournalReader) -> list[_Log]:
        """Nobody is owed the output of an attempt that went down with its node, or has been replaced."""
        if self._by_runner:
            return self._place.owed
        owed = []
        for log in self._place.owed:
            latest = journal.latest_attempts(self._job, range(log.subtask, log.subtask + 1)).get(log.subtask)
            is_void = latest is not None and (latest.number > log.number or latest.reason == Reason.NODE_LOST)
            if not is_void or self._request.HasField("attempt"):
                owed.append(log)
        return owed

    def _owed_by_connected_nodes(self) -> list[_Log]:
        return [log for log in self._place.owed if self._links.is_connected(log.node)]

    async def _stored_by_task(self, subtasks: range) -> list[StoredLog]:
        return await self._runtime.journal.read(
            lambda journal: journal.logs_by_task(self._job, subtasks, _LOGS_PER_FETCH)
        )

    async def _stored_by_time(self) -> list[StoredLog]:
        job, subtask, after = self._job, self._subtask, self._place.done
        return await self._runtime.journal.read(
            lambda journal: journal.logs_by_time(job, subtask, after, _LOGS_PER_FETCH)
        )

    async def _check_attempt(self) -> None:
        if self._subtask is None or not self._request.HasField("attempt"):
            return
        one = range(self._subtask, self._subtask + 1)
        live = self._runtime.dispatcher.jobs.get(self._job)
        execution = live.graph.vertex_of(self._subtask).live.get(self._subtask) if live else None
        ended = await self._runtime.journal.read(lambda journal: journal.latest_attempts(self._job, one))
        latest = max(
            [attempt_number(execution.attempt) if execution else 0, *(each.number for each in ended.values())]
        )
        if self._request.attempt > latest:
            raise NotFound(
                f"the task has no attempt {self._request.attempt}; they count from 0, and its latest is "
                f"{latest}"
            )

    def _is_over(self) -> bool:
        job = self._runtime.dispatcher.jobs.get(self._job)
        if job is None or self._subtask is None:
            return job is None
        vertex = job.graph.vertex_of(self._subtask)
        if execution := vertex.live.get(self._subtask):
            return (
                self._request.HasField("attempt")
                and attempt_number(execution.attempt) > self._request.attempt
            )
        return self._subtask not in vertex.untouched or vertex.untouched_state is TaskState.CANCELED

    def _running(self) -> list[_Log]:
        job = self._runtime.dispatcher.jobs.get(self._job)
        slots = job.slots.values() if job else ()
        if self._by_runner:
            return [_Log(slot.id, 0, slot.node) for slot in slots if slot.opened_by is not None]
        logs = [
            _Log(execution.subtask, attempt_number(execution.attempt), slot.node)
            for slot in slots
            for execution in slot.executions.values()
            if TaskState.RUNNING in execution.timestamps and self._subtask in (None, execution.subtask)
        ]
        return [
            log
            for log in logs
            if not self._request.HasField("attempt") or log.number == self._request.attempt
        ]

    def _wanted(self, stored: Sequence[StoredLog], running: Sequence[_Log]) -> list[_Log]:
        request, latest = self._request, {log.subtask: log.number for log in running}

        def is_wanted(log: StoredLog) -> bool:
            if request.HasField("attempt"):
                return log.number == request.attempt
            if request.all_attempts or (request.follow and log.serial > self._place.began_at):
                return True
            return not log.superseded and log.number >= latest.get(log.subtask, 0)

        return [_Log(log.subtask, log.number, log.node, log.serial) for log in stored if is_wanted(log)]

    async def _send(self, logs: Sequence[_Log]) -> AsyncIterator[pb.ReadLogsResponse]:
        for node, group in groupby(logs, key=lambda log: log.node):
            left = list(group)
            # A log that grows faster than it is read is left at the end that it had when first seen.
            ends: dict[str, int] = {}
            while left:
                parts = await self._page(node, left[:_LOGS_PER_FETCH])
                if not parts:
                    self._owe(left)
                    break
                response, count = pb.ReadLogsResponse(), 0
                for log, part in zip(left, parts, strict=False):
                    at_end = part.position >= ends.setdefault(log.key, part.end)
                    self._take(log, part, at_end, response)
                    count += at_end
                left = left[count:]
                if response.chunks:
                    response.resume_token = msgspec.json.encode(self._place) if self._request.follow else b""
                    yield response

    async def _page(self, node: str, logs: Sequence[_Log]) -> Sequence[nodes_pb.LogPart]:
        links = self._links
        if links.kept and links.is_departed(node):
            return await links.kept.read(node, self._fetch(logs), [log.serial or math.inf for log in logs])
        # A follower does not let one node hold up the output of the others.
        if self._request.follow and not links.is_connected(node):
            return ()
        return await links.fetch_logs(node, self._fetch(logs))

    def _fetch(self, logs: Sequence[_Log]) -> nodes_pb.FetchLogs:
        tail = self._request.tail if self._request.HasField("tail") and self._place.tailing else None
        positions = self._place.positions
        cursors = [
            nodes_pb.LogCursor(subtask=log.subtask, attempt=log.number, position=positions.get(log.key))
            for log in logs
        ]
        return nodes_pb.FetchLogs(job=self._job, logs=cursors, tail=tail)

    def _owe(self, logs: Sequence[_Log]) -> None:
        place, owed = self._place, set(self._place.owed)
        # A follower tries a running task's log again in its next round anyway.
        new = [
            log for log in logs if log not in owed and (log.serial is not None or not self._request.follow)
        ]
        room = _OWED_KEPT - len(place.owed)
        place.owed += new[:room]
        place.given_up += len(new[room:])
        place.done = max([place.done, *(log.serial or 0 for log in logs)])

    def _take(self, log: _Log, part: nodes_pb.LogPart, at_end: bool, response: pb.ReadLogsResponse) -> None:
        chunks = list(part.chunks)
        if at_end and (log.serial is not None or not self._request.follow):
            self._place.positions.pop(log.key, None)
            self._place.done = max(self._place.done, log.serial or 0)
            if log in self._place.owed:
                self._place.owed.remove(log)
            chunks.append(pb.LogChunk(last=True))
        elif part.position:
            self._place.positions[log.key] = part.position
        step, index = self._name(log)
        for chunk in chunks:
            chunk.vertex, chunk.index, chunk.attempt = step, index, log.number
        response.chunks.extend(chunks)

    def _name(self, log: _Log) -> tuple[str, int]:
        """Its step, if the job has several, and its index."""
        if self._by_runner:
            return "", log.subtask
        vertices = self._plan.vertices
        vertex = vertices[bisect_right(vertices, log.subtask, key=lambda each: each.first) - 1]
        return vertex.label.name if len(vertices) > 1 else "", vertex.index_of(log.subtask)
