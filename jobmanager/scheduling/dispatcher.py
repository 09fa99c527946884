"""The pure whole of a JobManager: routes events to the InstanceManager, the core and each job."""

from collections import defaultdict

from jobmanager.core.objects import ApplicationId, Node, Shape
from jobmanager.core.rmproxy import Allocated, RMProxy
from jobmanager.execution.graph import JobListener
from jobmanager.execution.plan import JobId, JobPlan
from jobmanager.instances.instance import Instance, InstanceId, InstanceState, Registration
from jobmanager.instances.manager import InstanceManager, Refusal
from jobmanager.scheduling import recovery
from jobmanager.scheduling.context import Context
from jobmanager.scheduling.events import (
    Account,
    Freed,
    Heartbeat,
    Leaving,
    NodeEvent,
    Now,
    Outcomes,
    Returned,
    Started,
)
from jobmanager.scheduling.gateway import FreeSlot, Gateway
from jobmanager.scheduling.records import JobSubmitted, NodeLost, NodeRegistered
from jobmanager.scheduling.scheduler import DefaultScheduler


class Dispatcher:
    def __init__(
        self, epoch: int, heartbeat_timeout: float, last_job: int = 0, last_allocation: int = 0
    ) -> None:
        self.context = Context(epoch, RMProxy(last_allocation))
        self.journal = self.context.journal
        self.instances = InstanceManager(heartbeat_timeout, epoch)
        self.instances.add_listener(self._on_instance)
        self.jobs: dict[JobId, DefaultScheduler] = {}
        """Those that have not ended."""
        self.job_listeners: list[JobListener] = []
        self.gateways: dict[str, Gateway] = {}
        self.to_flush: dict[Gateway, None] = {}
        """Gateways that have gained instructions."""
        self.last_job = last_job
        self._by_application: dict[ApplicationId, DefaultScheduler] = {}
        self._timed: dict[JobId, None] = {}
        self._dead: list[Instance] = []

    def register(self, registration: Registration, now: Now) -> Instance | Refusal:
        known = self.instances.by_resource_id.get(registration.location.resource_id)
        answer = self.instances.register(registration, now.steady)
        self._bury(now)
        if isinstance(answer, Instance) and answer is not known:
            self._add_node(answer)
            self.journal.write(NodeRegistered(answer.id, registration))
        return answer

    def restore_node(self, instance: InstanceId, registration: Registration, now: Now) -> None:
        self.instances.restore(instance, registration, now.steady)
        self._add_node(self.instances.by_id[instance])

    def connect(self, instance: Instance, account: Account, now: Now) -> Gateway:
        """A control stream has opened, with the node's account of what it holds."""
        self.instances.disconnect(instance, now.steady)
        self.instances.connect(instance, now.steady)
        gateway, slots = self.gateways[instance.name], self.context.slots_by_node[instance.name]
        outcomes: defaultdict[int, list[Outcomes]] = defaultdict(list)
        for batch in account.outcomes:
            outcomes[batch.attempts.allocation].append(batch)
        for allocation in account.held.keys() - slots.keys():
            gateway.send(FreeSlot(allocation), now.steady)
        for allocation in outcomes.keys() - slots.keys():
            for batch in outcomes[allocation]:
                self._acknowledge_repeat(gateway, batch)
        for slot in list(slots.values()):
            recovery.reconcile(self.jobs[slot.job], slot, account.held.get(slot.id), outcomes[slot.id], now)
        return gateway

    def disconnect(self, instance: Instance, now: Now) -> None:
        self.instances.disconnect(instance, now.steady)
        if instance.state is not InstanceState.DEAD:
            for slot in list(self.context.slots_by_node[instance.name].values()):
                self.jobs[slot.job].pool.refile(slot, now)

    def report(self, gateway: Gateway, event: NodeEvent, now: Now) -> None:
        if not self.instances.heartbeat(gateway.instance.id, now.steady):
            return
        slots = self.context.slots_by_node[gateway.instance.name]
        match event:
            case Outcomes() if slot := slots.get(event.attempts.allocation):
                self.jobs[slot.job].reports.outcomes(slot, event, now)
                self.context.wake(slot.job)
            case Outcomes():
                self._acknowledge_repeat(gateway, event)
            case Started() if slot := slots.get(event.attempts.allocation):
                self.jobs[slot.job].reports.started(slot, event.attempts, event.at)
                self.context.wake(slot.job)
            case Returned() if slot := slots.get(event.attempts.allocation):
                self.jobs[slot.job].reports.returned(slot, event.attempts, now)
            case Freed() if slot := slots.get(event.allocation):
                self.jobs[slot.job].slot_gone(slot, None, now)
            case Heartbeat():
                self._check_slot_report(gateway, event, now)
            case Leaving():
                # It has reported every task that it started, so those still assigned to it lose nothing.
                self._vacate(gateway.instance, None, now)
                self.instances.declare_dead(gateway.instance, "its TaskManager was stopped")
                self._bury(now)

    def why_impossible(self, plan: JobPlan) -> str | None:
        shape = Shape(plan.vertex.resources, plan.vertex.require)
        cause = self.context.rm.why_impossible(shape)
        for name, dead in self.instances.dead_hosts.items() if cause else ():
            if Node(name, dead.registration.capacity, dead.registration.labels).could_run(shape):
                return f"{cause}; {name} could run it, but is down"
        return cause

    def submit(self, plan: JobPlan, key: str, spec: bytes, now: Now) -> JobId:
        self.last_job += 1
        job = self._add_job(JobId(self.last_job), plan, now)
        job.start(now)
        self.journal.write(JobSubmitted(job.summary(), key, spec))
        return job.graph.id

    def restore_job(self, plan: JobPlan, stored: recovery.StoredJob, now: Now) -> None:
        job = self._add_job(stored.summary.id, plan, now)
        recovery.restore(job, stored, self.gateways, self.context.epoch, now)

    def tick(self, now: Now) -> None:
        """Call a few times a second, before a step."""
        self.instances.expire(now.steady)
        self._bury(now)
        self.context.woken.update(self._timed)

    def step(self, now: Now) -> dict[JobId, None]:
        """Acts on everything that has happened since the last step, and returns the jobs that it touched."""
        touched: dict[JobId, None] = {}
        woken = self.context.woken
        while True:
            for job_id in list(woken):
                if job_id in self.jobs:
                    self.jobs[job_id].declare_needs(now)
            self._place(now)
            if not woken:
                return touched
            for job_id in list(woken):
                if job_id in self.jobs:
                    self._advance(self.jobs[job_id], now)
                touched[job_id] = woken.pop(job_id)

    def _place(self, now: Now) -> None:
        while decisions := self.context.rm.schedule(now.steady):
            for decision in decisions:
                allocation = decision.allocation
                job = self._by_application[allocation.ask.application.id]
                if isinstance(decision, Allocated):
                    gateway = self.gateways[allocation.node.id]
                    job.pool.accept(allocation, gateway)
                    job.slot_opened_on(allocation.node.id, gateway.instance.registration.directory)
                else:
                    job.pool.refile(job.pool.slots[allocation.id], now)

    def _advance(self, job: DefaultScheduler, now: Now) -> None:
        job.advance(now)
        if job.has_timer and not job.ended:
            self._timed[job.graph.id] = None
        else:
            self._timed.pop(job.graph.id, None)
        if job.ended:
            del self.jobs[job.graph.id], self._by_application[job.pool.application.id]

    def _add_job(self, job_id: JobId, plan: JobPlan, now: Now) -> DefaultScheduler:
        job = self.jobs[job_id] = DefaultScheduler(job_id, plan, self.context, now)
        self._by_application[job.pool.application.id] = job
        for listener in self.job_listeners:
            job.graph.add_listener(listener)
        return job

    def _add_node(self, instance: Instance) -> None:
        self.gateways[instance.name] = Gateway(instance, self.to_flush)
        self.context.slots_by_node[instance.name] = {}
        self.context.rm.add_node(instance.name, instance.registration.capacity, instance.registration.labels)

    def _on_instance(self, instance: Instance) -> None:
        # Only notes the change. Waiting tasks hear of it in the next step.
        gateway = self.gateways.get(instance.name)
        if gateway and gateway.instance is instance:
            gateway.reset()
            self.context.rm.set_schedulable(instance.name, instance.state is InstanceState.ALIVE)
        if instance.state is InstanceState.DEAD:
            self._dead.append(instance)

    def _bury(self, now: Now) -> None:
        while self._dead:
            instance = self._dead.pop()
            self._vacate(instance, instance.cause_of_death, now)
            del self.gateways[instance.name], self.context.slots_by_node[instance.name]
            self.context.rm.remove_node(instance.name)
            self.journal.write(NodeLost(instance.name))

    def _vacate(self, instance: Instance, lost_because: str | None, now: Now) -> None:
        for slot in list(self.context.slots_by_node[instance.name].values()):
            self.jobs[slot.job].slot_gone(slot, lost_because, now)

    def _acknowledge_repeat(self, gateway: Gateway, outcomes: Outcomes) -> None:
        """Outcomes of a slot that is already free were taken before, but may not be safe yet."""
        job = self.jobs.get(JobId(outcomes.job))
        when_safe = job.ledger.when_safe if job else self.journal.after_commit
        when_safe(lambda _: gateway.acknowledge(outcomes.id))
        if job:
            job.wake()

    def _check_slot_report(self, gateway: Gateway, report: Heartbeat, now: Now) -> None:
        gateway.instance.clock_skew = report.wall_clock - now.wall
        slots, reported = self.context.slots_by_node[gateway.instance.name], set(report.allocations)
        for allocation in reported - slots.keys():
            gateway.send(FreeSlot(allocation), now.steady)
        for slot in list(slots.values()):
            if slot.opened_by is not None and slot.opened_by <= report.follows and slot.id not in reported:
                self.jobs[slot.job].slot_gone(slot, "it no longer has the task's slot", now)
        if gateway.confirm(report.follows, now.steady) > self.instances.heartbeat_timeout:
            # A deployment has timed out. The node's next account says which tasks to deploy again.
            self.disconnect(gateway.instance, now)
