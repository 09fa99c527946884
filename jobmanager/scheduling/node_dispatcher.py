"""Routes what nodes do, from registration to death, to the InstanceManager, the core and each job."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from math import inf

from jobmanager.execution.plan import JobId
from jobmanager.instances.instance import Instance, InstanceId, InstanceState, Registration
from jobmanager.instances.manager import InstanceManager, Refusal
from jobmanager.scheduling import admission, recovery
from jobmanager.scheduling.context import Context
from jobmanager.scheduling.drains import Drains
from jobmanager.scheduling.events import (
    Account,
    Attempts,
    Fitness,
    ForeignGpus,
    Freed,
    Heartbeat,
    Leaving,
    MemoryShort,
    NodeEvent,
    Now,
    Outcomes,
    PortLeased,
    Returned,
    SlotEvent,
    SlotResized,
    SlotUse,
    Started,
    Stopping,
)
from jobmanager.scheduling.gateway import FreeSlot, Gateway
from jobmanager.scheduling.node_health import NodeHealth
from jobmanager.scheduling.records import NodeLost, NodeRegistered
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.scheduling.slot import Slot, SlotState
from jobmanager.scheduling.slot_sizes import SlotSizes
from slotyard.labels import HOSTNAME


class NodeDispatcher:
    def __init__(
        self,
        context: Context,
        instances: InstanceManager,
        jobs: Mapping[JobId, DefaultScheduler],
        health: NodeHealth,
        sizes: SlotSizes,
        drains: Drains,
        to_flush: dict[Gateway, None],
    ) -> None:
        self._context, self._rm, self._journal = context, context.rm, context.journal
        self._nodes, self._gateways = context.rm.home.books.nodes.by_id, context.gateways
        self._accountant = context.accountant
        self._instances = instances
        self._jobs = jobs
        self._health = health
        self._sizes = sizes
        self._drains = drains
        self._to_flush = to_flush
        self._dead: list[Instance] = []
        instances.add_listener(self._on_instance)

    def register(self, registration: Registration, now: Now) -> Instance | Refusal:
        known = self._instances.by_resource_id.get(registration.location.resource_id)
        answer = self._instances.register(registration, now.steady)
        self._bury(now)
        if isinstance(answer, Instance) and answer is not known:
            self._add_node(answer)
            self._journal.write(NodeRegistered(answer.id, registration))
        return answer

    def restore_node(self, instance: InstanceId, registration: Registration, now: Now) -> None:
        self._instances.restore(instance, registration, now.steady)
        self._add_node(restored := self._instances.by_id[instance])
        if registration.probation:
            self._context.probations.restore(restored, registration.probation, now.steady, now.wall)

    def connect(self, instance: Instance, account: Account, now: Now) -> Gateway:
        """A control stream has opened, with the node's account of what it holds."""
        self._instances.disconnect(instance, now.steady)
        self._instances.connect(instance, now.steady)
        gateway, slots = self._gateways[instance.name], self._context.slots_by_node[instance.name]
        self._rm.set_foreign_devices(self._nodes[instance.name], account.foreign_gpus)
        self._rm.set_lifetime(self._nodes[instance.name], now.steady + account.lifetime)
        if instance.drain:
            self._health.reconsider(instance, now)
        outcomes: defaultdict[int, list[Outcomes]] = defaultdict(list)
        for batch in account.outcomes:
            outcomes[batch.attempts.allocation].append(batch)
            gateway.kept.add(batch.id)
        for allocation in account.held.keys() - slots.keys():
            gateway.send(FreeSlot(allocation), now.steady)
        for allocation in outcomes.keys() - slots.keys():
            for batch in outcomes[allocation]:
                self._acknowledge_repeat(gateway, batch)
        self._accountant.now = now
        for slot in list(slots.values()):
            if slot.state is SlotState.RECOVERING:
                self._accountant.ran_on(slot, _worked_until(account.held.get(slot.id), outcomes[slot.id]))
            recovery.reconcile(self._jobs[slot.job], slot, account.held.get(slot.id), outcomes[slot.id], now)
        self._health.set_fault(instance, account.fault, now)
        return gateway

    def disconnect(self, instance: Instance, now: Now) -> None:
        self._instances.disconnect(instance, now.steady)
        if instance.state is not InstanceState.DEAD:
            for slot in list(self._context.slots_by_node[instance.name].values()):
                slot.pool.refile(slot, now)

    def report(self, gateway: Gateway, event: NodeEvent, now: Now) -> None:
        if not self._instances.heartbeat(gateway.instance.id, now.steady):
            return
        slots = self._context.slots_by_node[gateway.instance.name]
        self._accountant.now = now
        if isinstance(event, Outcomes):
            gateway.kept.add(event.id)
        match event:
            case Outcomes() if slot := slots.get(event.attempts.allocation):
                self._jobs[slot.job].reports(slot).outcomes(slot, event, now)
                self._health.observe(slot, event, now)
                self._heard_from(slot, now)
            case Outcomes():
                self._acknowledge_repeat(gateway, event)
            case Started() if slot := slots.get(event.attempts.allocation):
                self._jobs[slot.job].reports(slot).started(slot, event.attempts, event.at)
                self._heard_from(slot, now)
            case Returned() if slot := slots.get(event.attempts.allocation):
                self._jobs[slot.job].reports(slot).returned(slot, event.attempts, now)
            case Freed() if slot := slots.get(event.allocation):
                self._jobs[slot.job].slot_gone(slot, None, now)
            case PortLeased() if (slot := slots.get(event.allocation)) and self._jobs[slot.job].stages:
                if gang := self._jobs[slot.job].stages[slot.pool.number].gang:
                    gang.port_leased(event)
                self._context.wake(slot.job)
            case SlotResized() if slot := slots.get(event.allocation):
                self._sizes.answered(slot, event, now)
            case MemoryShort() if slot := slots.get(event.allocation):
                self._jobs[slot.job].memory_short(slot, event.limit)
            case SlotEvent() if (slot := slots.get(event.allocation)) and (
                stream := self._jobs[slot.job].stream
            ):
                stream.hear(slot, event, now)
            case SlotUse() if slot := slots.get(event.allocation):
                self._accountant.hear(slot, event)
            case ForeignGpus():
                self._rm.set_foreign_devices(self._nodes[gateway.instance.name], event.ids)
            case Fitness():
                self._health.set_fault(gateway.instance, event.fault, now)
            case Heartbeat():
                self._check_slot_report(gateway, event, now)
            case Stopping():
                gateway.instance.stopping = True
                self._health.reconsider(gateway.instance, now)
            case Leaving():
                # It has reported every task that it started, so those still assigned to it lose nothing.
                self._vacate(gateway.instance, None, now)
                self._instances.declare_dead(gateway.instance, "its TaskManager was stopped")
                self._bury(now)

    def dismiss(self, names: Set[str]) -> None:
        """These nodes, and no others, are to go. They keep what they hold, and are granted no more."""
        changed, self._instances.dismissed = self._instances.dismissed ^ names, names
        for instance in filter(None, map(self._instances.by_resource_id.get, sorted(changed))):
            self._rm.set_schedulable(self._nodes[instance.name], self._instances.is_open(instance))

    def tick(self, now: Now) -> None:
        self._instances.expire(now.steady)
        self._bury(now)

    def _add_node(self, instance: Instance) -> None:
        self._drains.inherit(instance)
        self._gateways[instance.name] = Gateway(instance, self._to_flush)
        self._context.slots_by_node[instance.name] = {}
        labels = {**instance.registration.labels, HOSTNAME: instance.name}
        self._rm.add_node(
            self._rm.home,
            instance.name,
            instance.registration.capacity,
            labels,
            admission.devices_of(instance),
        )

    def _on_instance(self, instance: Instance) -> None:
        # Only notes the change. Waiting tasks hear of it in the next step.
        gateway = self._gateways.get(instance.name)
        if gateway and gateway.instance is instance:
            self._context.connections += 1
            gateway.reset(self._context.connections)
            self._rm.set_schedulable(self._nodes[instance.name], self._instances.is_open(instance))
        if instance.state is InstanceState.DEAD:
            self._dead.append(instance)

    def _bury(self, now: Now) -> None:
        while self._dead:
            instance = self._dead.pop()
            self._context.probations.forget(instance)
            if instance.name in self._instances.dismissed:
                self._drains.forget(instance)  # A provider's worker never comes back.
            self._vacate(instance, instance.cause_of_death, now)
            del self._gateways[instance.name], self._context.slots_by_node[instance.name]
            self._rm.remove_node(
                self._nodes[instance.name], f"node {instance.name} was lost: {instance.cause_of_death}"
            )
            self._journal.write(NodeLost(instance.name))

    def _vacate(self, instance: Instance, lost_because: str | None, now: Now) -> None:
        for slot in list(self._context.slots_by_node[instance.name].values()):
            self._jobs[slot.job].slot_gone(slot, lost_because, now)

    def _heard_from(self, slot: Slot, now: Now) -> None:
        if slot.deployed is not None:
            self._context.timings.deployments.observe(now.steady - slot.deployed)
            slot.deployed = None
        self._context.wake(slot.job)

    def _acknowledge_repeat(self, gateway: Gateway, outcomes: Outcomes) -> None:
        """Outcomes of a slot that is already free were taken before, but may not be safe yet."""
        job = self._jobs.get(JobId(outcomes.job))
        when_safe = job.when_safe if job else self._journal.after_commit
        when_safe(lambda _: gateway.acknowledge(outcomes.id))
        if job:
            job.wake()

    def _check_slot_report(self, gateway: Gateway, report: Heartbeat, now: Now) -> None:
        gateway.instance.clock_skew = report.wall_clock - now.wall
        slots, reported = self._context.slots_by_node[gateway.instance.name], set(report.allocations)
        for use in report.uses:
            if user := slots.get(use.allocation):
                self._accountant.hear(user, use)
        for allocation in reported - slots.keys():
            gateway.send(FreeSlot(allocation), now.steady)
        for slot in list(slots.values()):
            if slot.opened_by is not None and slot.opened_by <= report.follows and slot.id not in reported:
                self._jobs[slot.job].slot_gone(slot, "it no longer has the task's slot", now)
        if gateway.confirm(report.follows, now.steady) > self._instances.heartbeat_timeout:
            # A deployment has timed out. The node's next account says which tasks to deploy again.
            self.disconnect(gateway.instance, now)


def _worked_until(held: Attempts | None, outcomes: Sequence[Outcomes]) -> float:
    if held and held.subtasks:
        return inf
    return max((max(each.ended) + each.clock_offset for each in outcomes), default=-inf)
