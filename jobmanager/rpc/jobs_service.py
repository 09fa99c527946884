"""The Jobs service: the public API."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Final

import structlog

from jobmanager.execution.graph import JobSummary
from jobmanager.execution.plan import JobId, JobPlan
from jobmanager.journal.blobs import STAGING
from jobmanager.rpc import specs, views
from jobmanager.rpc.contexts import Call, as_status
from jobmanager.rpc.job_lookup import find_plan, find_subtask, stored_spec
from jobmanager.rpc.log_reading import read_logs
from jobmanager.rpc.node_links import NodeLinks
from jobmanager.rpc.resizes_service import ResizesService
from jobmanager.rpc.task_listing import list_tasks
from jobmanager.rpc.waits import TimedCall, Waits
from jobmanager.runtime import Runtime
from slotyard.daemon import first_to_end
from slotyard.errors import InvalidRequest, Refused
from slotyard.queue_names import is_within
from slotyard.states import TaskState
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import jobs_pb2_grpc

log = structlog.get_logger()

_WATCH_SECONDS: Final = 0.2
_ENDED_JOBS_LISTED: Final = 100
_JOBS_PER_PAGE: Final = 50


class JobsService(jobs_pb2_grpc.JobsServicer):
    """Every reply about a job waits for the journal, so that no client sees what a crash could undo."""

    def __init__(self, runtime: Runtime, links: NodeLinks, waits: Waits, resizes: ResizesService) -> None:
        self._resizes = resizes
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._links = links
        self._waits = waits
        self._keys = asyncio.Lock()

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Call) -> pb.SubmitJobResponse:
        async with as_status(context):
            spec, user = request.spec, request.user or "admin"
            large = any(
                len(vertex.array.entries) + len(vertex.array.ranges) > 1000 for vertex in spec.vertices
            )
            make_plan = partial(specs.plan_new, spec, user, groups=request.groups)
            plan = await asyncio.to_thread(make_plan) if large else make_plan()
            if not spec.key:
                return await self._submit(plan, spec, STAGING)
            async with self._keys:
                await self._runtime.durable()
                if existing := await self._runtime.journal.read(
                    lambda journal: journal.job_with_key(user, spec.key)
                ):
                    return pb.SubmitJobResponse(id=existing, existing=True)
                return await self._submit(plan, spec, STAGING)

    async def RetryJob(self, request: pb.RetryJobRequest, context: Call) -> pb.SubmitJobResponse:
        async with as_status(context):
            job = request.id
            if job in self._dispatcher.jobs:
                raise Refused(f"job {job} has not ended\nwait for it, or cancel it, and then retry")
            summary = await self._runtime.stored_summary(job)
            if not summary.label.command:
                raise Refused(f"job {job} was an Executor, whose calls end with their client")
            if summary.label.bound_to:
                raise Refused(
                    f"job {job} ran a container of {summary.label.application}\napply its manifest again"
                )
            finished = await self._runtime.journal.read(lambda journal: journal.finished_subtasks(job))
            if summary.tasks.keys() <= {TaskState.FINISHED}:
                raise Refused(f"job {job} has no failed or cancelled task")
            spec = await asyncio.to_thread(
                specs.spec_for_retry, await stored_spec(self._runtime, job), summary.label, finished, request
            )
            plan = await asyncio.to_thread(
                specs.plan_new, spec, summary.label.user, job, summary.label.groups
            )
            return await self._submit(plan, spec, job)

    async def GetJob(self, request: pb.GetJobRequest, context: Call) -> pb.JobStatus:
        async with as_status(context):
            return await self._status(request.id)

    async def WaitJob(self, request: pb.GetJobRequest, context: TimedCall) -> pb.JobStatus:
        async with as_status(context):
            with self._waits.waiting(request.waiter, request.id, context) as wait:
                await first_to_end(self._end_of(request.id), wait.until_refused())
            return await self._status(request.id)

    async def WatchJob(self, request: pb.GetJobRequest, context: TimedCall) -> AsyncIterator[pb.JobStatus]:
        async with as_status(context):
            with self._waits.waiting(request.waiter, request.id, context) as wait:
                last = None
                while True:
                    over = request.id not in self._dispatcher.jobs
                    if (status := await self._status(request.id)) != last:
                        yield (last := status)
                    if over:
                        return
                    wait.check()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._end_of(request.id), _WATCH_SECONDS)

    async def ListJobs(
        self, request: pb.ListJobsRequest, context: Call
    ) -> AsyncIterator[pb.ListJobsResponse]:
        async with as_status(context):
            count = request.ended if request.HasField("ended") else _ENDED_JOBS_LISTED
            if count < 0:
                raise InvalidRequest("ended must be 0 or more")
            journal_id, wanted = self._runtime.journal.id, partial(_is_wanted, request)
            jobs = {
                job: views.live_job_status(live, journal_id)
                for job, live in self._dispatcher.jobs.items()
                if not (request.user or request.queue) or wanted(live.summary())
            }
            await self._runtime.durable()
            ended = await self._runtime.journal.read(lambda journal: journal.latest_ended(count, wanted))
            for summary in ended:
                jobs[summary.id] = views.job_status(summary, journal_id)
            ordered = [jobs[job] for job in sorted(jobs)]
            for start in range(0, len(ordered), _JOBS_PER_PAGE):
                yield pb.ListJobsResponse(jobs=ordered[start : start + _JOBS_PER_PAGE])

    async def ListTasks(
        self, request: pb.ListTasksRequest, context: Call
    ) -> AsyncIterator[pb.ListTasksResponse]:
        async with as_status(context):
            async for page in list_tasks(self._runtime, request.id, set(request.states)):
                yield page

    async def CancelJob(self, request: pb.CancelJobRequest, context: Call) -> pb.JobStatus:
        async with as_status(context):
            subtask = None
            if request.HasField("task"):
                subtask = find_subtask(request.id, await find_plan(self._runtime, request.id), request.task)
                # Until its nodes have reported, a task that seems to wait may have run.
                await self._runtime.until(request.id, lambda: not self._is_recovering(request.id))
            if job := self._dispatcher.jobs.get(JobId(request.id)):
                with self._runtime.event() as now:
                    if subtask is None:
                        job.cancel("cancelled on request", now)
                    else:
                        job.cancel_tasks([subtask], now)
            return await self._status(request.id)

    async def ResizeJob(self, request: pb.ResizeJobRequest, context: Call) -> pb.ResizeResponse:
        async with as_status(context):
            return await self._resizes.resize_job(request)

    async def ExplainJob(self, request: pb.GetJobRequest, context: Call) -> pb.Explanation:
        async with as_status(context):
            await self._runtime.durable()
            if job := self._dispatcher.jobs.get(JobId(request.id)):
                explanation = job.explain()
                return pb.Explanation(reason=explanation.reason, message=explanation.message)
            summary = await self._runtime.stored_summary(request.id)
            return pb.Explanation(reason="not-waiting", message=f"the job has ended as {summary.state}")

    async def ReadLogs(
        self, request: pb.ReadLogsRequest, context: TimedCall
    ) -> AsyncIterator[pb.ReadLogsResponse]:
        async with as_status(context):
            waiter = request.waiter if request.follow else pb.Waiter()
            with self._waits.waiting(waiter, request.id, context) as wait:
                async for response in read_logs(self._runtime, self._links, request, wait):
                    yield response

    async def ListNodes(self, request: pb.ListNodesRequest, context: Call) -> pb.ListNodesResponse:
        instances, nodes = self._dispatcher.instances, self._dispatcher.nodes
        known = sorted((instances.dead_hosts | instances.by_resource_id).items())
        return pb.ListNodesResponse(
            nodes=[views.node_status(instance, nodes.get(name)) for name, instance in known]
        )

    async def _submit(self, plan: JobPlan, spec: pb.JobSpec, upload_of: int) -> pb.SubmitJobResponse:
        if cause := self._dispatcher.why_refused(plan, spec.wait_for_nodes):
            raise Refused(cause)
        if name := spec.vertices[0].surroundings.upload:
            upload = self._runtime.blobs.find(upload_of, name)
            # Before the job exists, so that the journal never has a job without its upload.
            self._runtime.blobs.attach(upload, self._dispatcher.last_job + 1)
        stored = spec.SerializeToString()
        with self._runtime.event() as now:
            job = self._dispatcher.submit(plan, spec.key, stored, now)
        queue = self._dispatcher.jobs[job].summary().queue
        log.info("job_submitted", job=job, name=plan.label.name, user=plan.label.user)
        await self._runtime.durable()
        return pb.SubmitJobResponse(id=job, queue=queue)

    async def _status(self, job_id: int) -> pb.JobStatus:
        job = self._dispatcher.jobs.get(JobId(job_id))
        if job is None:
            return views.job_status(await self._runtime.stored_summary(job_id), self._runtime.journal.id)
        status = views.live_job_status(job, self._runtime.journal.id)
        await self._runtime.durable()
        return status

    async def _end_of(self, job: int) -> None:
        await self._runtime.until(job, lambda: job not in self._dispatcher.jobs)

    def _is_recovering(self, job_id: int) -> bool:
        job = self._dispatcher.jobs.get(JobId(job_id))
        return job is not None and job.pool.recovering > 0


def _is_wanted(request: pb.ListJobsRequest, job: JobSummary) -> bool:
    return request.user in ("", job.label.user) and (not request.queue or is_within(job.queue, request.queue))
