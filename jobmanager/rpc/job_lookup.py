"""Finds an application, or a job's plan and tasks whether the job is in memory or only in the journal."""

import asyncio

from jobmanager.core.names import did_you_mean
from jobmanager.core.objects import Application, ApplicationId
from jobmanager.core.rmproxy import RMProxy
from jobmanager.execution.plan import JobId, JobKind, JobPlan, VertexPlan
from jobmanager.rpc.specs import plan_stored
from jobmanager.runtime import Runtime
from slotyard.errors import NotFound
from slotyard.wire.v1 import jobs_pb2 as pb


async def find_plan(runtime: Runtime, job: int) -> JobPlan:
    if live := runtime.dispatcher.jobs.get(JobId(job)):
        return live.graph.plan
    summary = await runtime.stored_summary(job)
    return await asyncio.to_thread(plan_stored, await stored_spec(runtime, job), summary)


async def stored_spec(runtime: Runtime, job: int) -> bytes:
    spec = await runtime.journal.read(lambda journal: journal.spec(job))
    if spec is None:
        raise NotFound(f"job {job} has ended and left the history")
    return spec


def find_subtask(job: int, plan: JobPlan, task: pb.TaskSelector) -> int:
    vertex = find_vertex(job, plan, task.vertex)
    if vertex.indexes is None:
        return task.index
    position = vertex.indexes.subtask_of(task.index)
    if position is None:
        first, last = vertex.indexes[0], vertex.indexes[len(vertex.indexes) - 1]
        owner = f"{vertex.label.name} of job {job}" if len(plan.vertices) > 1 else f"job {job}"
        raise NotFound(f"{owner} has no task {task.index}; its first is {first} and its last is {last}")
    return vertex.first + position


def find_vertex(job: int, plan: JobPlan, name: str) -> VertexPlan:
    names = [vertex.label.name for vertex in plan.vertices]
    if name in names or (not name and len(names) == 1):
        return plan.vertices[names.index(name) if name else 0]
    if len(names) == 1:
        raise NotFound(f"job {job} has no vertex {name[:256]!r}; its vertex is {names[0]!r}")
    what = "step" if plan.label.kind is JobKind.STEPS else "vertex"
    listed = ", ".join(names[:20]) + ", …" * (len(names) > 20)
    if not name:
        raise NotFound(f"name the task's {what}, as in {names[0]}:0; job {job} has {listed}")
    raise NotFound(
        f"job {job} has no {what} {name[:256]!r}{did_you_mean(name[:256], names)}; it has {listed}"
    )


def find_application(rm: RMProxy, application_id: str, partition: str) -> Application:
    """With no partition, the first that has the id, starting with the JobManager's own."""
    partitions = (rm.home, *rm.partitions.values())
    live = (each.applications.by_id.get(ApplicationId(application_id)) for each in partitions)
    for application in (*filter(None, live), *reversed(rm.ended)):
        if application.id == application_id and partition in ("", application.partition):
            return application
    known, shown = list(rm.home.applications.by_id)[:1000], application_id[:256]
    guess = did_you_mean(shown, known)
    raise NotFound(f"there is no application {shown!r}{guess}\n`slotyard apps` lists them")
