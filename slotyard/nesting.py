"""Notices when a task waits for a job that cannot start, because waiting tasks hold what the job needs."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Final

from slotyard.errors import ClusterUnavailable, Refused
from slotyard.resources import MEMORY, VCORE, Resources
from slotyard.states import ENDED, TaskState
from slotyard.wire.session import Session
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import queues_pb2
from slotyard.wire.values import resources_from_wire

CHECK_SECONDS: Final = 0.5
_CERTAIN_SECONDS: Final = 2.0
_TURN_SECONDS: Final = 2.0
"""Each waiter gives up this much later than the one with the next newer job, whose slot may do for all."""
_TURNS: Final = 5
_SECONDS_A_JOB: Final = 0.02
"""Every waiter lists every job, so with many jobs each must look less often."""


def own_slot() -> str:
    """The id of the allocation that this process runs in, if it is part of a task."""
    slot = os.environ.get("SLOTYARD_SLOT", "")
    return slot if slot.isascii() and slot.isdecimal() and len(slot) < 20 else ""


@dataclass(frozen=True, slots=True)
class Deadlock:
    slots: frozenset[str]
    """Their tasks have submitted jobs, none of which can go on."""
    jobs: tuple[int, ...]
    """Those of the jobs that hold nothing, newest first."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    jobs: Sequence[pb.JobStatus]
    nodes: Sequence[pb.Node]
    queues: Sequence[queues_pb2.Queue]

    def deadlock(self) -> Deadlock:
        """Supposes that every slot with a child job is stuck, and clears those whose children can go on."""
        children = defaultdict[str, list[pb.JobStatus]](list)
        for job in self.jobs:
            if job.parent_slot and any(count for state, count in job.tasks.items() if state not in ENDED):
                children[job.parent_slot].append(job)
        stuck = {slot.id for job in self.jobs for slot in job.allocations if slot.id in children}
        while True:
            held = _Held(self, stuck)
            still = {slot for slot in stuck if all(map(held.stops, children[slot]))}
            if still == stuck:
                starved = (job.id for slot in stuck for job in children[slot] if not job.allocations)
                return Deadlock(frozenset(stuck), tuple(sorted(starved, reverse=True)))
            stuck = still


class _Held:
    """What stuck slots hold. All else will come free by itself."""

    def __init__(self, snapshot: Snapshot, stuck: set[str]) -> None:
        self._stuck = stuck
        self._nodes = [node for node in snapshot.nodes if node.state != "DEAD"]
        self._queues = snapshot.queues
        self._on_node = defaultdict[str, Resources](Resources)
        self._in_queue = defaultdict[str, Resources](Resources)
        self._jobs_in_queue = defaultdict[str, set[int]](set)
        for job in snapshot.jobs:
            for slot in (slot for slot in job.allocations if slot.id in stuck):
                self._on_node[slot.node] += (granted := resources_from_wire(slot.granted))
                for queue in _lineage(job.queue):
                    self._in_queue[queue] += granted
                    self._jobs_in_queue[queue].add(job.id)

    def stops(self, job: pb.JobStatus) -> bool:
        if job.allocations:
            return all(slot.id in self._stuck for slot in job.allocations)
        ask, count = resources_from_wire(job.resources), job.gang or 1
        if self._room(ask, {}) < count:
            return False  # It waits for a larger cluster, and not for these slots.
        lineage = _lineage(job.queue)
        return (
            self._room(ask, self._on_node) < count
            or any(self._fills(queue, ask * count) for queue in self._queues if queue.name in lineage)
            # Labels and users' limits do not show here, but nothing else is left to wait for.
            or all(resources_from_wire(node.allocated) == self._on_node[node.name] for node in self._nodes)
        )

    def _room(self, ask: Resources, held: Mapping[str, Resources]) -> int:
        left = (resources_from_wire(node.capacity) - held.get(node.name, Resources()) for node in self._nodes)
        return sum(max(min(room[name] // amount for name, amount in ask.items()), 0) for room in left)

    def _fills(self, queue: queues_pb2.Queue, ask: Resources) -> bool:
        wanted, most = self._in_queue[queue.name] + ask, dict(queue.max.named)
        if queue.max.HasField("cpus"):
            most[VCORE] = round(queue.max.cpus * 1000)
        if queue.max.HasField("memory"):
            most[MEMORY] = queue.max.memory
        return 0 < queue.max_applications <= len(self._jobs_in_queue[queue.name]) or any(
            wanted[name] > most[name] for name in ask if name in most
        )


def _lineage(queue: str) -> list[str]:
    parts = queue.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


class DeadlockWatch:
    """For whoever waits for a job. Outside a task, `needed` is false and `check` does nothing."""

    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        self._slot = own_slot()
        self._next_look = 0.0
        self._seen: tuple[Deadlock, int] | None = None
        self._since = 0.0

    @property
    def needed(self) -> bool:
        return bool(self._slot)

    def check(self) -> None:
        """Call it every CHECK_SECONDS. Raises Refused once a deadlock has lasted."""
        if not self._slot or monotonic() < self._next_look:
            return
        try:
            seen = self._look()
        except ClusterUnavailable:  # The waiter meets the outage too, and knows how long to bear it.
            seen = None
        if seen != self._seen:
            self._seen, self._since = seen, monotonic()
        elif seen:
            turn = min(seen[0].jobs.index(self._job), _TURNS)
            if monotonic() - self._since >= _CERTAIN_SECONDS + turn * _TURN_SECONDS:
                raise Refused(self._explain(seen[0]))

    def _look(self) -> tuple[Deadlock, int] | None:
        """The deadlock that the job is in, and a count that grows whenever a task in a stuck slot ends."""
        session = self._session
        job = session.call(session.jobs.GetJob, pb.GetJobRequest(id=self._job))
        if job.parent_slot != self._slot or job.allocations or not job.tasks.get(TaskState.SCHEDULED):
            return None
        jobs = [
            each for page in session.stream(session.jobs.ListJobs, pb.ListJobsRequest()) for each in page.jobs
        ]
        self._next_look = monotonic() + len(jobs) * _SECONDS_A_JOB
        nodes = session.call(session.jobs.ListNodes, pb.ListNodesRequest()).nodes
        queues = session.call(session.queues.ListQueues, queues_pb2.ListQueuesRequest()).queues
        # The JobManager's own partition comes first, and a shim's may have queues of the same names.
        deadlock = Snapshot(
            jobs, nodes, [each for each in queues if each.partition == queues[0].partition]
        ).deadlock()
        holders = [each for each in jobs if any(slot.id in deadlock.slots for slot in each.allocations)]
        # A task may use another cluster than its own, where its slot's id means nothing.
        if self._job not in deadlock.jobs or not self._is_among(holders):
            return None
        return deadlock, sum(each.tasks.get(state, 0) for each in holders for state in ENDED)

    def _is_among(self, holders: Iterable[pb.JobStatus]) -> bool:
        own = (os.environ.get("SLOTYARD_JOB_ID"), self._slot, os.environ.get("SLOTYARD_NODE"))
        return any((str(job.id), slot.id, slot.node) == own for job in holders for slot in job.allocations)

    def _explain(self, deadlock: Deadlock) -> str:
        others = len(deadlock.slots) - 1
        holders = f"this task and {others:,} more, which all wait" if others else "this task, which waits"
        return (
            f"deadlock: job {self._job} cannot start, because what it needs is held by {holders} "
            "for jobs submitted from inside a task\n"
            "leave room for them: run fewer outer tasks at once (max_workers, --throttle), or give those "
            "fewer cpus"
        )
