"""Takes new jobs, and retries of ended ones."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import structlog

from jobmanager.access.authority import Authority
from jobmanager.access.callers import CALLER
from jobmanager.execution.graph import JobSummary
from jobmanager.execution.plan import JobId, JobPlan
from jobmanager.journal.blobs import STAGING
from jobmanager.rpc import dataflow_specs, retries, retry_history, specs
from jobmanager.rpc.job_lookup import stored_spec
from jobmanager.runtime import Runtime
from jobmanager.scheduling.admission import most_slots
from slotyard.errors import NotFound, Refused
from slotyard.queue_names import placed_elsewhere
from slotyard.states import JobState
from slotyard.wire.checks import check_name
from slotyard.wire.v1 import jobs_pb2 as pb

log = structlog.get_logger()


class Submissions:
    def __init__(self, runtime: Runtime, authority: Authority) -> None:
        self._authority = authority
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._retrying = asyncio.Lock()
        self._keys = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        """A lock for each, since clients give every job a key, and submissions should share commits."""

    async def submit(self, request: pb.SubmitJobRequest) -> pb.SubmitJobResponse:
        spec, user = request.spec, CALLER.get().user
        size = sum(len(vertex.array.entries) + len(vertex.array.ranges) + 10 for vertex in spec.vertices)
        make_plan = partial(specs.plan_new, spec, user, groups=CALLER.get().groups)
        plan = await asyncio.to_thread(make_plan) if size > 1000 else make_plan()
        if plan.dataflow and dataflow_specs.needs_parallelism(spec):
            next_job, most = JobId(self._dispatcher.last_job + 1), plan.dataflow.bounds.most
            slots = most_slots(self._dispatcher.rm, self._dispatcher.prospects, next_job, plan, most)
            dataflow_specs.set_parallelism(spec, slots)
            plan = make_plan()
        return await self._once(user, spec.key, partial(self._admit, plan, spec, STAGING))

    async def retry(self, request: pb.RetryJobRequest) -> pb.SubmitJobResponse:
        job = request.id
        await self._authority.rights.require_job(job, "retry it")
        check_name("key", request.key)
        self._runtime.require_room()
        if job in self._dispatcher.jobs:
            raise Refused(f"job {job} has not ended\nwait for it, or cancel it, and then retry")
        summary = await self._runtime.stored_summary(job)
        return await self._once(summary.label.user, request.key, partial(self._retry, request, summary))

    async def _once(
        self, user: str, key: str, admit: Callable[[], Awaitable[pb.SubmitJobResponse]]
    ) -> pb.SubmitJobResponse:
        if not key:
            return await admit()
        async with self._keys.setdefault((user, key), asyncio.Lock()):
            while True:
                is_complete = await self._runtime.caught_up()
                if found := await self._runtime.journal.read(lambda journal: journal.job_with_key(user, key)):
                    return pb.SubmitJobResponse(id=found, existing=True)
                if is_complete:
                    return await admit()
                self._runtime.require_room()

    async def _retry(self, request: pb.RetryJobRequest, summary: JobSummary) -> pb.SubmitJobResponse:
        job, caller = request.id, CALLER.get()
        if cause := retries.why_not_retriable(summary):
            raise Refused(cause)
        finished = await self._runtime.journal.read(lambda journal: journal.finished_subtasks(job))
        stored = await stored_spec(self._runtime, job)
        spec = await asyncio.to_thread(retries.spec_for_retry, stored, summary, finished, request)
        spec.key = request.key
        await retry_history.still_awaited(self._runtime, summary, spec)
        # It is the owner's code, so it stays the owner's job, whoever retries it.
        groups = caller.groups if caller.user == summary.label.user else summary.label.groups
        plan = await asyncio.to_thread(specs.plan_new, spec, summary.label.user, summary, groups)
        async with self._retrying:
            await retry_history.check_not_overtaken(self._runtime, summary)
            return await self._admit(plan, spec, job, retries.inherited(plan, summary, finished))

    async def _admit(
        self, plan: JobPlan, spec: pb.JobSpec, uploads_of: int, finished: Sequence[int] = ()
    ) -> pb.SubmitJobResponse:
        self._runtime.require_room()
        for name in specs.uploads_of(spec) if uploads_of == STAGING else ():
            self._authority.uploads.require(name)
        async with self._runtime.blobs.lending(uploads_of, list(specs.uploads_of(spec))) as attach_uploads:
            ended = await self._ended_among(plan.after | plan.after_any)
            self._runtime.require_room()
            if cause := self._dispatcher.waiting.why_full(plan.label.user) or self._dispatcher.why_refused(
                retries.still_to_run(plan, finished), spec.wait_for_nodes
            ):
                raise Refused(cause)
            # Before the job exists, so that the journal never has a job without its uploads.
            attach_uploads(self._dispatcher.last_job + 1)
        stored = spec.SerializeToString()
        with self._runtime.event() as now:
            job = self._dispatcher.submit(plan, spec.key, stored, now, ended, finished)
        if plan.label.retry_of:
            self._authority.audit.record("retry", f"job {plan.label.retry_of}", f"as job {job}")
        scheduler = self._dispatcher.jobs[job]
        response = pb.SubmitJobResponse(id=job, queue=scheduler.graph.queue)
        if placed_elsewhere(spec.queue, response.queue) and (application := scheduler.holdings.application):
            response.passed_over = self._dispatcher.rm.why_passed_over(application)
        log.info("job_submitted", job=job, name=plan.label.name, user=plan.label.user)
        await self._runtime.save_submission(job)
        return response

    async def _ended_among(self, jobs: frozenset[int]) -> dict[int, JobState]:
        """It is complete on return, though more may end while it reads."""
        ended: dict[int, JobState] = {}
        while unread := sorted(job for job in jobs if job not in self._dispatcher.jobs and job not in ended):
            for job in unread:
                try:
                    state = (await self._runtime.stored_summary(job)).state
                except NotFound as error:
                    raise NotFound(f"it cannot run after job {job}: {error}") from None
                if job not in self._dispatcher.jobs:
                    ended[job] = state
        return ended
