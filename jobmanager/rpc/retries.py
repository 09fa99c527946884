"""Works out the job that runs again what an ended one did not finish."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from jobmanager.execution.graph import JobSummary, VertexSummary
from jobmanager.execution.plan import JobId, JobKind, JobPlan
from jobmanager.execution.subtask_set import SubtaskSet
from jobmanager.rpc.specs import slots_of
from jobmanager.runtime import Runtime
from slotyard.errors import Refused
from slotyard.indexes import Indexes
from slotyard.states import JobState, TaskState
from slotyard.wire.checks import indexes_of
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import duration, range_to_wire, resources_to_wire


def check_retriable(job: JobSummary) -> None:
    if job.label.kind is JobKind.EXECUTOR:
        raise Refused(f"job {job.id} was an Executor, whose calls end with their client")
    if job.label.bound_to:
        raise Refused(f"job {job.id} ran a container of {job.label.application}\napply its manifest again")
    if job.state is JobState.FINISHED or job.tasks.keys() <= {TaskState.FINISHED}:
        raise Refused(f"job {job.id} has no failed or cancelled task")


def spec_for_retry(
    stored: bytes, job: JobSummary, finished: Sequence[int], request: pb.RetryJobRequest
) -> pb.JobSpec:
    """The same job, at its latest size. A lone array keeps only the tasks that did not finish."""
    spec = pb.JobSpec.FromString(stored)
    if spec.vertices[0].command.terminal:
        raise Refused(f"job {job.id} was a shell, which ends with its terminal\nopen another: slotyard shell")
    spec.key = ""
    if job.stream and job.stream.latest:
        spec.dataflow.streaming.resume = job.stream.latest.handle
    if job.label.kind is JobKind.COMMAND and spec.vertices[0].HasField("array"):
        _narrow(spec.vertices[0], finished)
    some_failed = job.label.kind is JobKind.STEPS and TaskState.FAILED in job.tasks
    for vertex, before in zip(slots_of(spec), job.vertices, strict=False):
        _carry_over(vertex, before)
        if not some_failed or TaskState.FAILED in before.tasks:
            _change(vertex, request)
    return spec


def inherited(plan: JobPlan, job: JobSummary, finished: Sequence[int]) -> list[int]:
    """The subtasks of steps that need not run again. A gang runs whole."""
    if job.label.kind is not JobKind.STEPS:
        return []
    broken = {
        subtask
        for vertex, before in zip(plan.vertices, job.vertices, strict=True)
        if vertex.label.gang and before.tasks.keys() != {TaskState.FINISHED}
        for subtask in vertex.subtasks
    }
    return [subtask for subtask in finished if subtask not in broken]


def still_to_run(plan: JobPlan, finished: Sequence[int]) -> JobPlan:
    """For checking only: without the steps that are inherited whole."""

    def is_inherited(subtasks: range) -> bool:
        return bisect_left(finished, subtasks.stop) - bisect_left(finished, subtasks.start) == len(subtasks)

    return replace(
        plan, vertices=[each for each in plan.vertices if not (finished and is_inherited(each.subtasks))]
    )


async def still_awaited(runtime: Runtime, job: JobSummary, spec: pb.JobSpec) -> None:
    """Leaves the spec waiting for what the job was still waiting for, or for the latest retry of that."""
    spec.after_any[:] = [each for each in spec.after_any if each in job.waiting_for]
    spec.after[:] = [
        await _latest_retry(runtime, job.id, each) for each in spec.after if each in job.waiting_for
    ]


async def last_retry(runtime: Runtime, job: int) -> int:
    """The latest job that retries this one, or 0."""
    live = [
        each.graph.id for each in runtime.dispatcher.jobs.values() if each.graph.plan.label.retry_of == job
    ]
    await runtime.durable()
    # A retry ends after the job that it retries, so the search stops there.
    ended = await runtime.journal.read(
        lambda journal: journal.latest_ended(1, lambda each: job in (each.label.retry_of, each.id))
    )
    return max([0, *live, *(each.id for each in ended if each.id != job)])


async def check_not_overtaken(runtime: Runtime, job: JobSummary) -> None:
    """Refuses a retry that would repeat what an earlier one, or a retry of that, has done or is doing."""
    latest, repeats = int(job.id), False
    while later := await last_retry(runtime, latest):
        live = runtime.dispatcher.jobs.get(JobId(later))
        if live and not live.stopping and not job.stream:
            raise Refused(
                f"job {later} is already a retry of job {latest}, and has not ended\n"
                "wait for it, or cancel it"
            )
        summary = live.summary() if live else await runtime.stored_summary(later)
        latest, repeats = later, repeats or _has_gone_further(summary, job)
    if job.stream and latest != job.id:
        raise Refused(
            f"job {latest} has already gone on from the last checkpoint of job {job.id}\n"
            "retry that one, or output would be repeated"
        )
    if repeats:
        raise Refused(
            f"job {job.id} has been retried, last as job {latest}, and tasks have finished since\n"
            f"so that they do not run twice, retry job {latest} if it has failures left"
        )


def _has_gone_further(retry: JobSummary, job: JobSummary) -> bool:
    """A job file's retry counts what it inherits as finished, and a dataflow's starts over."""
    if job.label.kind is JobKind.DATAFLOW:
        return retry.state is JobState.FINISHED
    before = job.tasks.get(TaskState.FINISHED, 0) if job.label.kind is JobKind.STEPS else 0
    return retry.tasks.get(TaskState.FINISHED, 0) > before


async def _latest_retry(runtime: Runtime, child: int, parent: int) -> int:
    while later := await last_retry(runtime, parent):
        parent = later
    if (
        parent not in runtime.dispatcher.jobs
        and (await runtime.stored_summary(parent)).state is not JobState.FINISHED
    ):
        raise Refused(
            f"job {child} depends on job {parent}, which did not finish\n"
            f"retry that first: slotyard retry {parent}"
        )
    return parent


def _narrow(vertex: pb.Vertex, finished: Sequence[int]) -> None:
    indexes, entries = indexes_of(vertex), vertex.array.entries
    left = SubtaskSet(range(len(indexes)), without=finished)
    array = pb.Array(
        ranges=map(range_to_wire, Indexes.of(indexes[subtask] for subtask in left).ranges),
        entries=[entries[subtask] for subtask in left] if entries else (),
        task_count=vertex.array.task_count or len(indexes),
    )
    vertex.array.CopyFrom(array)


def _carry_over(vertex: pb.Vertex, before: VertexSummary) -> None:
    vertex.surroundings.append_output = not before.skipped or vertex.surroundings.append_output
    vertex.resources.CopyFrom(resources_to_wire(before.label.resources))
    vertex.throttle = before.label.throttle
    if before.label.time_limit:
        vertex.ending.time_limit.CopyFrom(duration(before.label.time_limit))
    if vertex.resources.memory >= vertex.memory_max:
        vertex.memory_max = 0


def _change(vertex: pb.Vertex, request: pb.RetryJobRequest) -> None:
    if request.HasField("memory"):
        vertex.resources.memory = request.memory
    if not 0 < vertex.resources.memory < vertex.memory_max:
        vertex.memory_max = 0
    if request.HasField("time_limit"):
        vertex.ending.time_limit.CopyFrom(request.time_limit)
