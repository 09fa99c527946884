"""Works out the job that runs again what an ended one did not finish."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from jobmanager.execution.graph import JobSummary, VertexSummary
from jobmanager.execution.plan import JobKind, JobPlan
from jobmanager.execution.subtask_set import SubtaskSet
from jobmanager.rpc.specs import slots_of
from slotyard.indexes import Indexes
from slotyard.states import JobState, TaskState
from slotyard.wire.checks import indexes_of
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import duration, range_to_wire, resources_to_wire


def why_not_retriable(job: JobSummary) -> str:
    if job.label.kind is JobKind.EXECUTOR:
        return f"job {job.id} was an Executor, whose calls end with their client"
    if job.label.bound_to:
        return f"job {job.id} ran a container of {job.label.application}\napply its manifest again"
    if job.label.is_shell:
        return f"job {job.id} was a shell, which ends with its terminal\nopen another: slotyard shell"
    if job.state is JobState.FINISHED or job.tasks.keys() <= {TaskState.FINISHED}:
        return f"job {job.id} has no failed or cancelled task"
    return ""


def spec_for_retry(
    stored: bytes, job: JobSummary, finished: Sequence[int], request: pb.RetryJobRequest
) -> pb.JobSpec:
    """The same job, at its latest size. A lone array keeps only the tasks that did not finish."""
    spec = pb.JobSpec.FromString(stored)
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


def is_broken_gang(vertex: VertexSummary) -> bool:
    return bool(vertex.label.gang) and vertex.tasks.keys() != {TaskState.FINISHED}


def inherited(plan: JobPlan, job: JobSummary, finished: Sequence[int]) -> list[int]:
    """The subtasks of steps that need not run again. A gang runs whole."""
    if job.label.kind is not JobKind.STEPS:
        return []
    broken = {
        subtask
        for vertex, before in zip(plan.vertices, job.vertices, strict=True)
        if is_broken_gang(before)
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
