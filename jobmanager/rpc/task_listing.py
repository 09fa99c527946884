"""Lists a job's tasks a page at a time, from the graph for those in flight and the journal for the rest."""

from collections.abc import AsyncIterator, Collection
from typing import Final

from jobmanager.execution.attempt import EndedAttempt, Execution
from jobmanager.execution.plan import JobId, VertexPlan
from jobmanager.rpc.job_lookup import find_plan
from jobmanager.runtime import Runtime
from jobmanager.scheduling.scheduler import DefaultScheduler
from slotyard import limits
from slotyard.attempt_id import attempt_number
from slotyard.states import Reason, TaskState
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import task_state_to_wire, timestamp

_PAGE: Final = 1000


async def list_tasks(
    runtime: Runtime, job: int, states: Collection[int]
) -> AsyncIterator[pb.ListTasksResponse]:
    vertex = (await find_plan(runtime, job)).vertex
    pages = _calls_in_flight(runtime, job) if vertex.indexes is None else _array(runtime, job, vertex)
    async for tasks in pages:
        response, size = pb.ListTasksResponse(), 0
        for task in tasks:
            if not states or task.state in states:
                response.tasks.append(task)
                if (size := size + len(task.entry) + len(task.message)) > limits.BATCH_BYTES // 4:
                    yield response
                    response, size = pb.ListTasksResponse(), 0
        if response.tasks:
            yield response


async def _calls_in_flight(runtime: Runtime, job: int) -> AsyncIterator[list[pb.Task]]:
    live = runtime.dispatcher.jobs.get(JobId(job))
    executions = sorted(live.vertex.live.values(), key=lambda execution: execution.subtask) if live else []
    for start in range(0, len(executions), _PAGE):
        assert live
        yield [_in_flight(live, execution) for execution in executions[start : start + _PAGE]]


async def _array(runtime: Runtime, job: int, vertex: VertexPlan) -> AsyncIterator[list[pb.Task]]:
    subtasks = range(len(vertex.indexes or ()))
    for start in range(0, len(subtasks), _PAGE):
        yield await _page(runtime, job, vertex, subtasks[start : start + _PAGE])


async def _page(runtime: Runtime, job: int, vertex: VertexPlan, page: range) -> list[pb.Task]:
    live = runtime.dispatcher.jobs.get(JobId(job))
    in_flight: dict[int, pb.Task] = {}
    if live:
        in_flight = {
            each: _in_flight(live, live.vertex.live[each]) for each in page if each in live.vertex.live
        }
    untouched = live.vertex.untouched_state if live else TaskState.CANCELED
    await runtime.durable()
    ended = await runtime.journal.read(lambda journal: journal.latest_attempts(job, page))
    tasks = []
    for subtask in page:
        if subtask in in_flight:
            task = in_flight[subtask]
            if subtask in ended and not task.node:
                task.reason, task.message = ended[subtask].reason, ended[subtask].message
        elif subtask in ended:
            task = _ended(ended[subtask])
        else:
            reason = Reason.CANCELED if untouched is TaskState.CANCELED else ""
            task = pb.Task(state=task_state_to_wire(untouched), reason=reason)
        task.vertex, task.index = vertex.name, vertex.index_of(subtask)
        if vertex.entries:
            task.entry = vertex.entries[subtask].decode(errors="backslashreplace")
        tasks.append(task)
    return tasks


def _in_flight(job: DefaultScheduler, execution: Execution) -> pb.Task:
    slot, started = job.pool.slots.get(execution.allocation), execution.timestamps.get(TaskState.RUNNING)
    return pb.Task(
        vertex=job.vertex.plan.name,
        index=job.vertex.plan.index_of(execution.subtask),
        attempt=attempt_number(execution.attempt),
        state=task_state_to_wire(execution.state),
        node=slot.node if slot else "",
        started=None if started is None else timestamp(started),
    )


def _ended(attempt: EndedAttempt) -> pb.Task:
    return pb.Task(
        attempt=attempt.number,
        state=task_state_to_wire(attempt.state),
        node=attempt.node,
        exit_code=attempt.exit_code,
        reason=attempt.reason,
        message=attempt.message,
        started=None if attempt.started is None else timestamp(attempt.started),
        ended=timestamp(attempt.ended),
        peak_memory=attempt.peak_memory,
        cpu_seconds=attempt.cpu_seconds,
    )
