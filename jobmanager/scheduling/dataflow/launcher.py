"""Finds slots for a dataflow's ready regions, and deploys each once it has them all.

A bundle is the attempts that share one slot. A region of one bundle takes any of the job's idle slots. A
wider one has a pool of its own, which the core fills in one step.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Final

from jobmanager.execution.attempt import Execution
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.slot_sharing import preferred_nodes, score, share_slots
from jobmanager.execution.strategies import Batch
from jobmanager.execution.topology import Exchange, Group
from jobmanager.scheduling.dataflow.descriptors import Descriptors
from jobmanager.scheduling.dataflow.layout import Layout
from jobmanager.scheduling.dataflow.results import Located, Results, locate
from jobmanager.scheduling.deployer import Deployer, submit
from jobmanager.scheduling.events import Now
from jobmanager.scheduling.holdings import Holdings
from jobmanager.scheduling.slot import Slot, SlotState
from jobmanager.scheduling.slot_pool import SlotPool
from slotyard import limits
from slotyard.attempt_id import attempt_number
from slotyard.resources import MEMORY
from slotyard.runner.deployment import encode
from slotyard.states import TaskState

IDLE_SECONDS: Final = 1.0
"""How long an empty slot keeps its warm runner for the next stage, unless another application wants it."""
_SLOTS_RANKED: Final = 64

Bundle = list[Execution]


@dataclass(slots=True)
class _WideRegion:
    pool: SlotPool
    size: int
    waiting: dict[int, Bundle]
    """By first subtask."""


class Launcher:
    def __init__(
        self,
        graph: ExecutionGraph,
        layout: Layout,
        results: Results,
        descriptors: Descriptors,
        holdings: Holdings,
    ) -> None:
        self.has_deployed = False
        self.awaited_node = ""
        """It has the next region's input, and is not connected."""
        self.deployed_at: dict[int, int] = {}
        """By subtask, the cluster's count of connections when this JobManager last sent it."""
        self.least_memory = 0
        """What each slot must have, since a task ran out of less."""
        self._graph = graph
        self._layout = layout
        self._results = results
        self._descriptors = descriptors
        self._holdings = holdings
        self._line: OrderedDict[int, Bundle] = OrderedDict()
        """The regions of one bundle that wait, by first subtask."""
        self._wide: dict[int, _WideRegion] = {}
        self.together: dict[int, Bundle] = {}
        """The waiting bundles of a streaming job, which finds their slots itself."""
        self.lent: list[SlotPool] = []
        """That job's own pools."""
        self.common = self.new_pool(0, 0)

    @property
    def waiting(self) -> int:
        return (
            len(self._line) + len(self.together) + sum(len(region.waiting) for region in self._wide.values())
        )

    @property
    def pools(self) -> list[SlotPool]:
        return [self.common, *self.lent, *(region.pool for region in self._wide.values())]

    def pool(self, number: int) -> SlotPool:
        return self._wide_region(number - 1).pool if number else self.common

    def schedule(self, batches: Sequence[Batch], now: Now) -> None:
        for subtasks, together in batches:
            shared = (
                share_slots(self._layout.topology, subtasks) if together else [[each] for each in subtasks]
            )
            line = self._wide_region(subtasks[0]).waiting if together and len(shared) > 1 else self._line
            for members in shared:
                # After a restart of the JobManager, some may have ended.
                if bundle := list(
                    filter(None, (self._graph.vertex_of(each).claim(each) for each in members))
                ):
                    self._graph.transition_tasks(bundle, TaskState.SCHEDULED, now.wall)
                    line[members[0]] = bundle
        self._holdings.context.wake(self._graph.id)

    def withdraw(self, subtask: int) -> Bundle | None:
        """Takes the bundle that begins with this subtask out of its line."""
        lines = chain([self._line, self.together], (region.waiting for region in self._wide.values()))
        return next((line.pop(subtask) for line in lines if subtask in line), None)

    def requeue(self, bundle: Bundle, now: Now) -> bool:
        """Puts back a bundle that never started, unless the rest of its region needs it where it was."""
        subtask, layout = bundle[0].subtask, self._layout
        if layout.is_operator(subtask) and (
            layout.plan.streaming or (self._wide and layout.started_with(subtask)[0] in self._wide)
        ):
            return False
        self._graph.transition_tasks(bundle, TaskState.SCHEDULED, now.wall)
        self._line[subtask] = bundle
        self._line.move_to_end(subtask, last=False)
        return True

    def adopt(self, slot: Slot, subtask: int, attempt: int, now: Now) -> None:
        known = self._graph.vertex_of(subtask).live.get(subtask)
        is_current = known is not None and attempt_number(known.attempt) == attempt_number(attempt)
        if is_current and not slot.executions and (bundle := self.withdraw(subtask)):
            bundle[0].attempt = attempt
            self._assign(slot, bundle, now)

    def declare(self) -> None:
        for pool in self.pools if self.least_memory else ():
            pool.source.attainable(self.least_memory)
        regions, limit = self._wide.values(), self.common.limit or limits.AMOUNT
        room = (
            0 if self._holdings.recovering else limit - sum(each.size for each in regions if each.pool.slots)
        )
        for region in regions:
            is_next = bool(region.waiting) and not region.pool.slots and room >= region.size
            room -= region.size * is_next
            region.pool.declare(region.size if is_next else 0)
        spare = sum(1 for pool in self._unused_pools() for _ in pool.idle())
        self.common.declare(max(0, min(max(0, len(self._line) - spare) + self.common.in_use, room)))

    def release_outgrown(self, now: Now) -> None:
        for pool in self.pools if self.least_memory else ():
            least = pool.source.attainable(self.least_memory)
            for slot in [
                each for each in pool.idle() if each.allocation and each.allocation.in_force[MEMORY] < least
            ]:
                pool.release(slot, now)

    def launch(self, now: Now) -> list[int]:
        """Deploys all that it can. Returns subtasks whose region cannot start as things stand."""
        for pool in self.pools:
            pool.offer_back(True, now)
        self.release_outgrown(now)
        stuck = []
        for region in self._wide.values():
            if 0 < len(region.waiting) < region.size:
                stuck.append(next(iter(region.waiting)))
            elif region.waiting:
                self._launch_wide(region, now)
        return stuck + self._launch_line(now)

    def release_idle(self, done: bool, now: Now) -> None:
        assembling = any(region.waiting for region in self._wide.values())
        unused = self._unused_pools()
        for pool in unused if self._line else [self.common, *unused]:
            pool.release_idle(0 if done or assembling else IDLE_SECONDS, now)

    def _unused_pools(self) -> list[SlotPool]:
        return [*self.lent, *(region.pool for region in self._wide.values() if not region.waiting)]

    def _launch_wide(self, region: _WideRegion, now: Now) -> None:
        idle = sorted(region.pool.idle(), key=lambda slot: slot.id)
        if len(idle) == region.size:
            bundles, region.waiting = list(region.waiting.values()), {}
            self.deploy(list(zip(idle, bundles, strict=True)), {}, now)
        elif len(region.pool.slots) != region.size or not all(map(will_stay, region.pool.slots.values())):
            # The core grants all of them again, and only once none is left.
            region.pool.release_idle(0, now)

    def _launch_line(self, now: Now) -> list[int]:
        self.awaited_node = ""
        while self._line:
            subtask, bundle = next(iter(self._line.items()))
            inputs = self._blocking_inputs(bundle)
            if inputs is None:
                return self._without_input()
            away = (each for located in inputs.values() for each in located.gateways if not each.connected)
            if gateway := next(away, None):
                self.awaited_node = gateway.instance.name
                break
            if (slot := self._best_slot(subtask)) is None:
                break
            del self._line[subtask]
            self.deploy([(slot, bundle)], inputs, now)
        return []

    def _without_input(self) -> list[int]:
        """For each group with a lost partition, one of the subtasks that wait to read it."""
        readers = {
            group: subtask for subtask, bundle in self._line.items() for group in self._groups_read(bundle)
        }
        return [subtask for group, subtask in readers.items() if self._results.find(group) is None]

    def _blocking_inputs(self, bundle: Bundle) -> dict[Group, Located] | None:
        """None if one is lost."""
        inputs = {}
        for group in self._groups_read(bundle):
            if self._layout.topology.edges[group.edge].exchange is Exchange.BLOCKING:
                if (located := self._results.find(group)) is None:
                    return None
                inputs[group] = located
        return inputs

    def _best_slot(self, subtask: int) -> Slot | None:
        pools = [self.common, *self._unused_pools()]
        idle = list(islice(chain.from_iterable(pool.idle() for pool in pools), _SLOTS_RANKED))
        if len(idle) < 2 or not self._layout.is_operator(subtask):
            return idle[0] if idle else None
        gateways = self._holdings.context.gateways
        near = preferred_nodes(self._layout.topology, subtask, self._results.node_of)
        preferred = [(node, gateways[node].instance.registration.location.host) for node in near]
        return max(
            idle,
            key=lambda slot: score(slot.node, slot.gateway.instance.registration.location.host, preferred),
        )

    def deploy(self, placed: Sequence[tuple[Slot, Bundle]], inputs: dict[Group, Located], now: Now) -> None:
        places = {each.subtask: (each.attempt, slot.gateway) for slot, bundle in placed for each in bundle}
        topology = self._layout.topology
        for slot, bundle in placed:
            for group in self._groups_read(bundle):
                if group not in inputs:
                    first = group.producers.start - topology.firsts[topology.edges[group.edge].producer]
                    inputs[group] = locate(first, map(places.__getitem__, group.producers))
                for peer in inputs[group].gateways:
                    slot.gateway.introduce(peer.instance, now.steady)
            self._assign(slot, bundle, now)
            self.deployed_at.update((each.subtask, self._holdings.context.connections) for each in bundle)
            lead = bundle[0]
            lead.arguments = encode(self._descriptors.work_for(bundle, inputs))
            lead.callee = self._layout.plan.callee
            submit(slot, [lead], self._layout.prepare.plan, now)
            lead.arguments = b""
            slot.pool.refile(slot, now)

    def _assign(self, slot: Slot, bundle: Bundle, now: Now) -> None:
        Deployer.assign(slot, bundle)
        self._graph.transition_tasks(bundle, TaskState.DEPLOYING, now.wall)
        self._results.nodes.add(slot.node)
        self.has_deployed = True

    def _groups_read(self, bundle: Bundle) -> Iterator[Group]:
        for execution in bundle if self._layout.is_operator(bundle[0].subtask) else ():
            yield from self._layout.topology.read_by(execution.subtask)

    def _wide_region(self, first: int) -> _WideRegion:
        if first not in self._wide:
            size = len(share_slots(self._layout.topology, self._layout.started_with(first)))
            self._wide[first] = _WideRegion(self.new_pool(first + 1, size), size, {})
        return self._wide[first]

    def new_pool(self, number: int, gang: int) -> SlotPool:
        plan = self._layout.prepare.plan
        plan = replace(plan, label=replace(plan.label, gang=gang, throttle=0)) if gang else plan
        source = self._holdings.source_for(f"region-{number}" if gang else "tasks", plan, grows=False)
        pool = SlotPool(number, plan, self._holdings, source)
        pool.depth_limit = 1
        return pool


def will_stay(slot: Slot) -> bool:
    return (
        slot.state is not SlotState.RELEASING
        and slot.allocation is not None
        and not slot.allocation.releasing
    )
