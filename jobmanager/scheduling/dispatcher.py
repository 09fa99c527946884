"""The pure whole of a JobManager: takes jobs in, and steps them and the core. Nodes' events pass on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Final

from jobmanager.core.decisions import Allocated, Decision, Recalled, Resized, Revoked, application_in
from jobmanager.core.demand import Prospect
from jobmanager.core.objects import Allocation, Application
from jobmanager.core.rmproxy import RMProxy
from jobmanager.execution.graph import ExecutionGraph, JobListener
from jobmanager.execution.plan import JobId, JobPlan
from jobmanager.instances.manager import InstanceManager
from jobmanager.scheduling import admission, recovery
from jobmanager.scheduling.bindings import Binding
from jobmanager.scheduling.context import Context
from jobmanager.scheduling.drains import Drains
from jobmanager.scheduling.events import (
    Now,
)
from jobmanager.scheduling.gateway import Gateway
from jobmanager.scheduling.holdings import Holdings
from jobmanager.scheduling.home_shim import HomeShim
from jobmanager.scheduling.node_dispatcher import NodeDispatcher
from jobmanager.scheduling.node_health import NodeHealth
from jobmanager.scheduling.past_use_keeper import PastUseKeeper
from jobmanager.scheduling.records import Inherited, JobSubmitted, StoredJob
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.scheduling.slot_sizes import SlotSizes
from jobmanager.scheduling.slot_source import BoundAllocation, submission_of
from jobmanager.scheduling.waiting_jobs import WaitingJobs
from slotyard.states import JobState

GRANTS_PER_STEP: Final = 2000
"""About a fifth of a second, after which heartbeats and requests get their turn."""


class Dispatcher:
    def __init__(self, rm: RMProxy, epoch: int, heartbeat_timeout: float, last_job: int = 0) -> None:
        self.rm = rm
        self.cluster_id = rm.cluster_id
        self.nodes = rm.home.books.nodes.by_id
        self.context = Context(epoch, rm)
        self.journal = self.context.journal
        self.accountant = self.context.accountant
        self.instances = InstanceManager(heartbeat_timeout, epoch)
        self._health = NodeHealth(self.context, self.instances)
        self.jobs: dict[JobId, DefaultScheduler] = {}
        """Those that have not ended."""
        self.waiting = WaitingJobs()
        self.job_listeners: list[JobListener] = [self.context.timings.job_entered]
        self.shim_listeners: list[Callable[[Decision, Now], None]] = []
        """They hear what the core decides for applications that are not jobs."""
        self.home_shim = HomeShim(self.context, self.jobs)
        self.bindings = self.home_shim.bindings
        self._sizes = SlotSizes(self.context, self.jobs, self.bindings)
        self.past_use_keeper = PastUseKeeper(rm.past_use, self.journal)
        self.gateways = self.context.gateways
        self.to_flush: dict[Gateway, None] = {}
        """Gateways that have gained instructions."""
        self.drains = Drains(self.context, self.instances, self._health, self.jobs)
        self._from_nodes = nodes = NodeDispatcher(
            self.context, self.instances, self.jobs, self._health, self._sizes, self.drains, self.to_flush
        )
        self.register, self.restore_node, self.dismiss = nodes.register, nodes.restore_node, nodes.dismiss
        self.connect, self.disconnect, self.report = nodes.connect, nodes.disconnect, nodes.report
        self.last_job = last_job
        self.prospects: Sequence[Prospect] = ()
        """The workers that providers can start."""
        self._review_due = False
        self._grants_left = GRANTS_PER_STEP
        self._timed: dict[JobId, None] = {}
        self._ended: list[ExecutionGraph] = []
        self._followers: defaultdict[int, list[JobId]] = defaultdict(list)
        """By job, those that wait for it."""

    @property
    def cut_short(self) -> bool:
        """The last step may have left grants to make, so another should follow."""
        return self._grants_left <= 0

    def why_refused(self, plan: JobPlan, patient: bool) -> str | None:
        return admission.why_refused(
            self.rm,
            self.prospects,
            self.instances.dead_hosts,
            self.context.drained,
            JobId(self.last_job + 1),
            plan,
            patient,
        )

    def submit(
        self,
        plan: JobPlan,
        key: str,
        spec: bytes,
        now: Now,
        ended: Mapping[int, JobState] = {},
        finished: Sequence[int] = (),
    ) -> JobId:
        """Takes a job that `why_refused` has nothing against.

        Each job that it waits for is running, or in `ended`. It inherits the subtasks in `finished` from
        the job that it retries.
        """
        self.last_job += 1
        job = self._add_job(JobId(self.last_job), plan, None, now.wall, now)
        if finished:
            job.work.restore(StoredJob(job.summary(), spec, list(finished)), now)
        job.start(now)
        self.journal.write(JobSubmitted(job.summary(), key, spec))
        for vertex in job.graph.vertices if finished else ():
            if len(vertex.untouched) < len(subtasks := vertex.subtasks):
                self.journal.write(
                    Inherited(job.graph.id, plan.label.retry_of, subtasks.start, subtasks.stop)
                )
        # Those that fail it come last, so that its retry does not wait for one that had finished.
        fatal = {each for each in plan.after & ended.keys() if ended[each] is not JobState.FINISHED}
        for awaited in sorted(job.graph.waiting_for, key=lambda each: (each in fatal, each)):
            if awaited in ended:
                job.awaited_ended(awaited, ended[awaited], now)
            else:
                self._followers[awaited].append(job.graph.id)
        return job.graph.id

    def bind(
        self, allocation: Allocation, container: str, run: int, plan: JobPlan, spec: bytes, now: Now
    ) -> JobId:
        """Runs a one-task job in a shim's allocation, unless the container has had that run."""
        latest = self.bindings.latest(allocation.id).get(container)
        if latest and run <= latest.run:
            return latest.job
        label = replace(plan.label, bound_to=allocation.id, application=allocation.application.id)
        job = self.submit(replace(plan, label=label), "", spec, now)
        self.home_shim.bound(allocation, Binding(allocation.id, container, run, job))
        return job

    def restore_job(self, plan: JobPlan, stored: StoredJob, now: Now) -> None:
        summary = stored.summary
        job = self._add_job(summary.id, plan, summary.queue, min(summary.timestamps.values()), now)
        since = summary.timestamps.get(summary.state, now.wall)
        self.context.timings.job_found(summary.id, summary.state, since)
        recovery.restore(job, stored, self.gateways, now)
        if stored.slots or stored.finished or stored.unfinished:
            self.waiting.discard(summary.id)
        for awaited in summary.waiting_for if summary.state is JobState.CREATED else ():
            self._followers[awaited].append(summary.id)

    def tick(self, now: Now) -> None:
        """Call a few times a second, before a step."""
        self.accountant.now = now
        self._from_nodes.tick(now)
        self.context.woken.update(self._timed)
        self._review_due = True
        self._sizes.tick(now)
        self._health.tick(now)
        self.past_use_keeper.tick(now)
        self.accountant.tick()
        self.home_shim.end_unclaimed(now)
        for allocation in self.home_shim.overdue(now):
            self.home_shim.release(allocation, False, lambda: None, now)

    def step(self, now: Now) -> dict[JobId, None]:
        """Acts on everything that has happened since the last step, and returns the jobs that it touched."""
        touched: dict[JobId, None] = {}
        woken = self.context.woken
        self.rm.advance(now.steady)
        self.accountant.now = now
        self._health.settle(now)
        self._grants_left = GRANTS_PER_STEP
        while True:
            for job_id in list(woken):
                if job_id in self.jobs:
                    self.jobs[job_id].declare_needs(now)
            self._place(now)
            if not woken:
                self.accountant.settle()
                return touched
            for job_id in list(woken):
                if job_id in self.jobs:
                    self._advance(self.jobs[job_id], now)
                touched[job_id] = woken.pop(job_id)
            while self._ended:
                ended = self._ended.pop()
                for follower in filter(None, map(self.jobs.get, self._followers.pop(ended.id, ()))):
                    follower.awaited_ended(ended.id, ended.state, now)

    def _place(self, now: Now) -> None:
        """Lets the core decide, and passes its decisions on."""
        while (decisions := self.rm.schedule(max(0, self._grants_left))) or (
            self._review_due and not self.cut_short
        ):
            self._grants_left -= sum(isinstance(decision, Allocated) for decision in decisions)
            for decision in decisions:
                self._carry_out(decision, now)
            if not decisions:
                self._review_due = False
                self.rm.review()

    def _carry_out(self, decision: Decision, now: Now) -> None:
        application = application_in(decision)
        if not application.submission.job:
            if application.partition == self.rm.home.name:
                self.home_shim.hear(decision, now)
                if isinstance(decision, Resized):
                    self._sizes.changed(decision.allocation)
            for listener in self.shim_listeners:
                listener(decision, now)
            return
        job = self.jobs.get(JobId(application.submission.job))
        match decision:
            case Allocated() if job:
                if self.waiting.discard(job.graph.id):
                    self.context.timings.waits.observe(max(0, now.wall - max(job.graph.timestamps.values())))
                for allocation in decision.allocations:
                    job.holdings.pools[allocation.ask].accept(allocation.id, allocation)
                    node = self.gateways[allocation.node.id].instance
                    job.slot_opened_on(node.name, node.registration.directory)
            case Recalled(allocation) if job and allocation.live:
                job.slots[allocation.id].pool.refile(job.slots[allocation.id], now)
            case Resized(allocation) if job and allocation.live:
                slot = job.slots[allocation.id]
                slot.pool.record(slot)
                self._sizes.changed(allocation)
                slot.pool.refile(slot, now)
            case Revoked() if job and decision.allocation.live:
                job.preempt(job.slots[decision.allocation.id], decision.message, now)

    def _advance(self, job: DefaultScheduler, now: Now) -> None:
        job.advance(now)
        if job.work.has_timer and not job.ended:
            self._timed[job.graph.id] = None
        else:
            self._timed.pop(job.graph.id, None)
        if job.ended:
            del self.jobs[job.graph.id]
            self.accountant.job_ended(job.graph.id)
            self.waiting.discard(job.graph.id)
            self.context.detours.pop(job.graph.id, None)
            self.bindings.job_ended(job.graph.plan.label.bound_to, job.graph.id)
            self._ended.append(job.graph)

    def _add_job(
        self, job_id: JobId, plan: JobPlan, queue: str | None, at: float, now: Now
    ) -> DefaultScheduler:
        origin: Application | BoundAllocation
        if plan.label.bound_to:
            allocation = self.bindings.get(plan.label.bound_to)
            origin = BoundAllocation(self.rm, allocation)
            # Its shim decides whether it runs again.
            plan = replace(plan, vertices=[replace(plan.vertices[0], no_requeue=True)])
            if allocation:
                queue = allocation.application.queue.path
                self.bindings.job_started(allocation.id, job_id)
        else:
            origin = self.rm.add_application(self.rm.home, submission_of(job_id, plan, at), queue)
            assert not origin.ended, origin.message
            queue = origin.queue.path
            self.waiting.add(job_id, plan.label.user)
        holdings = Holdings(job_id, self.context, origin, plan.label.priority, plan.label.user)
        job = self.jobs[job_id] = DefaultScheduler(plan, holdings, queue or "", now)
        self.accountant.job_added(job.graph)
        self.context.timings.job_found(job_id, JobState.CREATED, now.wall)
        for listener in self.job_listeners:
            job.graph.add_listener(listener)
        return job
