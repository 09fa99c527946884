"""The Jobs service: the public API."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Final

from jobmanager.access.authority import Authority
from jobmanager.access.callers import CALLER
from jobmanager.execution.graph import JobSummary
from jobmanager.execution.plan import JobId, JobKind
from jobmanager.rpc import streams, views
from jobmanager.rpc.contexts import Call, as_status
from jobmanager.rpc.holds import Holds
from jobmanager.rpc.job_lookup import find_plan, find_subtask
from jobmanager.rpc.log_reading import read_logs
from jobmanager.rpc.node_links import NodeLinks
from jobmanager.rpc.node_requests import NodeRequests
from jobmanager.rpc.resizes_service import ResizesService
from jobmanager.rpc.submissions import Submissions
from jobmanager.rpc.task_listing import list_tasks
from jobmanager.rpc.turns import in_turns
from jobmanager.rpc.waits import TimedCall, Waits
from jobmanager.rpc.withholding import CANCELLED_BY, explain_to_caller, withhold, withhold_job
from jobmanager.runtime import Runtime
from jobmanager.scheduling.dataflow.results import Produced
from slotyard.daemon import first_to_end
from slotyard.errors import InvalidRequest, Refused
from slotyard.queue_names import is_within
from slotyard.states import JobState
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import jobs_pb2_grpc

_WATCH_SECONDS: Final = 0.2
_ENDED_JOBS_LISTED: Final = 100


class JobsService(jobs_pb2_grpc.JobsServicer):
    """Every reply about a job waits for the journal, so that no client sees what a crash could undo."""

    def __init__(
        self, runtime: Runtime, links: NodeLinks, waits: Waits, resizes: ResizesService, authority: Authority
    ) -> None:
        self._rights, self._audit = authority.rights, authority.audit
        self._resizes = resizes
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._links = links
        self._waits = waits
        self._submissions = Submissions(runtime, authority)
        self._holds = Holds(runtime, authority)
        self._nodes = NodeRequests(runtime, authority.audit)

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Call) -> pb.SubmitJobResponse:
        async with as_status(context):
            return await self._submissions.submit(request)

    async def RetryJob(self, request: pb.RetryJobRequest, context: Call) -> pb.SubmitJobResponse:
        async with as_status(context):
            return await self._submissions.retry(request)

    async def GetJob(self, request: pb.GetJobRequest, context: Call) -> pb.JobStatus:
        async with as_status(context):
            return await self.status_of(request.id)

    async def WaitJob(self, request: pb.GetJobRequest, context: TimedCall) -> pb.JobStatus:
        async with as_status(context):
            with self._waits.waiting(request.waiter, request.id, context) as wait:
                await first_to_end(self._end_of(request.id), wait.until_refused())
            await self._runtime.durable()
            return await self.status_of(request.id)

    async def WatchJob(self, request: pb.GetJobRequest, context: TimedCall) -> AsyncIterator[pb.JobStatus]:
        async with as_status(context):
            with self._waits.waiting(request.waiter, request.id, context) as wait:
                last = None
                while True:
                    if over := request.id not in self._dispatcher.jobs:
                        await self._runtime.durable()
                    status = await self.status_of(request.id)
                    if (gist := views.without_use(status)) != last:
                        last = gist
                        yield status
                    if over:
                        return
                    wait.check()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_WATCH_SECONDS):
                            await self._end_of(request.id)

    async def ListJobs(
        self, request: pb.ListJobsRequest, context: Call
    ) -> AsyncIterator[pb.ListJobsResponse]:
        async with as_status(context):
            count = request.ended if request.HasField("ended") else _ENDED_JOBS_LISTED
            if count < 0:
                raise InvalidRequest("ended must be 0 or more")
            journal_id, wanted = self._runtime.journal.id, partial(_is_wanted, request)
            jobs: dict[JobId, pb.JobStatus] = {}
            async for lot in in_turns(list(self._dispatcher.jobs)):
                now = self._runtime.now().wall
                for live in filter(None, map(self._dispatcher.jobs.get, lot)):
                    if not (request.user or request.queue) or wanted(live.summary()):
                        jobs[live.graph.id] = views.live_job_status(live, journal_id, now)
            if not await self._runtime.caught_up():
                jobs = await self._as_journalled(jobs, wanted)
            ended = await self._runtime.journal.read(lambda journal: journal.latest_ended(count, wanted))
            async for summaries in in_turns(ended):
                jobs.update((each.id, views.job_status(each, journal_id)) for each in summaries)
            async for lot in in_turns(sorted(jobs)):
                yield pb.ListJobsResponse(jobs=[self._shown(jobs.pop(job)) for job in lot])

    async def ListTasks(
        self, request: pb.ListTasksRequest, context: Call
    ) -> AsyncIterator[pb.ListTasksResponse]:
        async with as_status(context):
            whole = await self._rights.may_manage_job(request.id)
            async for page in list_tasks(
                self._runtime, request.id, set(request.states), request.earlier_attempts
            ):
                for task in () if whole else page.tasks:
                    withhold(task)
                yield page

    async def CancelJob(self, request: pb.CancelJobRequest, context: Call) -> pb.JobStatus:
        async with as_status(context):
            await self._rights.require_job(request.id, "cancel it")
            subtask, what = None, ""
            if request.HasField("task"):
                subtask = find_subtask(request.id, await find_plan(self._runtime, request.id), request.task)
                what = f"task {request.task.vertex}{':' * bool(request.task.vertex)}{request.task.index}"
                # Until its nodes have reported, a task that seems to wait may have run.
                await self._runtime.until(request.id, lambda: not self._is_recovering(request.id))
            if job := self._dispatcher.jobs.get(JobId(request.id)):
                if job.graph.state is not JobState.CANCELLING and not job.work.done:
                    self._audit.record("cancel", f"job {request.id}", what)
                with self._runtime.event() as now:
                    if subtask is None:
                        job.cancel(CANCELLED_BY + CALLER.get().user, now)
                    else:
                        job.work.cancel_tasks([subtask], now)
            await self._runtime.durable()
            return await self.status_of(request.id)

    async def HoldJob(self, request: pb.HoldJobRequest, context: Call) -> pb.JobStatus:
        async with as_status(context):
            await self._holds.hold(request)
            return await self.status_of(request.id)

    async def ReleaseJob(self, request: pb.ReleaseJobRequest, context: Call) -> pb.JobStatus:
        async with as_status(context):
            await self._holds.release(request)
            return await self.status_of(request.id)

    async def ResizeJob(self, request: pb.ResizeJobRequest, context: Call) -> pb.ResizeResponse:
        async with as_status(context):
            return await self._resizes.resize_job(request)

    async def SavepointJob(self, request: pb.SavepointJobRequest, context: Call) -> pb.SavepointJobResponse:
        async with as_status(context):
            await self._rights.require_job(request.id, "take a savepoint of it")
            return await streams.take_savepoint(self._runtime, request, self._audit)

    async def ExplainJob(self, request: pb.GetJobRequest, context: Call) -> pb.Explanation:
        async with as_status(context):
            if not await self._runtime.caught_up() and (
                request.id in self._dispatcher.jobs or await self._runtime.lagging_summary(request.id)
            ):
                message = f"nothing new starts or ends until there is room: {self._runtime.backlog.cause}"
                return pb.Explanation(reason="journal-full", message=message)
            if job := self._dispatcher.jobs.get(JobId(request.id)):
                own = explain_to_caller(job, self._rights)
                explanation = self._runtime.with_providers(own, job.holdings.application)
                return views.wait_explained(explanation, self._runtime.now().wall)
            summary = await self._runtime.stored_summary(request.id)
            return pb.Explanation(reason="not-waiting", message=f"the job has ended as {summary.state}")

    async def ReadLogs(
        self, request: pb.ReadLogsRequest, context: TimedCall
    ) -> AsyncIterator[pb.ReadLogsResponse]:
        async with as_status(context):
            await self._rights.require_job(request.id, "read its logs")
            waiter = request.waiter if request.follow else pb.Waiter()
            with self._waits.waiting(waiter, request.id, context) as wait:
                async for response in read_logs(self._runtime, self._links, request, wait):
                    yield response

    async def ListCollected(self, request: pb.GetJobRequest, context: Call) -> pb.ListCollectedResponse:
        async with as_status(context):
            await self._rights.require_job(request.id, "read its results")
            summary = await self._runtime.stored_summary(request.id)
            if summary.label.kind is not JobKind.DATAFLOW or summary.state is not JobState.FINISHED:
                raise Refused(f"job {request.id} is not a dataflow that has finished")
            attempts = await self._runtime.journal.read(lambda journal: journal.attempts(request.id))
            blobs = (Produced.decode(each.value).collected for each in attempts if each.final and each.value)
            return pb.ListCollectedResponse(blobs=filter(None, blobs))

    async def ListNodes(self, request: pb.ListNodesRequest, context: Call) -> pb.ListNodesResponse:
        return await self._nodes.listing()

    async def DrainNode(self, request: pb.DrainNodeRequest, context: Call) -> pb.Node:
        async with as_status(context):
            return await self._nodes.drain(request)

    async def ResumeNode(self, request: pb.ResumeNodeRequest, context: Call) -> pb.Node:
        async with as_status(context):
            return await self._nodes.resume(request)

    async def status_of(self, job_id: int, most_allocations: int | None = None) -> pb.JobStatus:
        job = self._dispatcher.jobs.get(JobId(job_id))
        runtime = self._runtime
        now = runtime.now().wall
        status = views.live_job_status(job, runtime.journal.id, now, most_allocations) if job else None
        if (lagging := await runtime.lagging_summary(job_id)) or status is None:
            status = views.job_status(lagging or await runtime.saved_summary(job_id), runtime.journal.id)
        return self._shown(status)

    def _shown(self, status: pb.JobStatus) -> pb.JobStatus:
        if not self._rights.may_manage(status.user, status.queue):
            withhold_job(status)
        return status

    async def _as_journalled(
        self, live: dict[JobId, pb.JobStatus], wanted: Callable[[JobSummary], bool]
    ) -> dict[JobId, pb.JobStatus]:
        """While the journal's disk is full, a job whose state it lacks is shown as the journal has it."""
        journal, behind = self._runtime.journal, set(self._runtime.backlog.jobs)
        saved = await journal.read(lambda reader: [reader.summary(job) for job in behind])
        shown = {job: status for job, status in live.items() if job not in behind}
        return shown | {
            each.id: views.job_status(each, journal.id) for each in saved if each and wanted(each)
        }

    async def _end_of(self, job: int) -> None:
        await self._runtime.until(job, lambda: job not in self._dispatcher.jobs)

    def _is_recovering(self, job_id: int) -> bool:
        job = self._dispatcher.jobs.get(JobId(job_id))
        return job is not None and job.holdings.recovering > 0


def _is_wanted(request: pb.ListJobsRequest, job: JobSummary) -> bool:
    return request.user in ("", job.label.user) and (not request.queue or is_within(job.queue, request.queue))
