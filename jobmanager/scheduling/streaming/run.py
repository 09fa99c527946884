"""A streaming dataflow's work, which is the adaptive scheduler: one round of tasks after another.

A round has one attempt of every subtask. It ends at a checkpoint, to rescale or for good, or by a failure.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Final

import msgspec

from jobmanager.execution.adaptive import Wish, desired_slots, fit, sufficient_slots
from jobmanager.execution.attempt import EndedAttempt, Execution
from jobmanager.execution.checkpoints import Ending
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.slot_sharing import share_slots
from jobmanager.scheduling.dataflow.launcher import will_stay
from jobmanager.scheduling.dataflow.results import Produced
from jobmanager.scheduling.dataflow.run import DataflowRun
from jobmanager.scheduling.events import Now, SlotEvent
from jobmanager.scheduling.gateway import CancelTasks
from jobmanager.scheduling.holdings import Holdings
from jobmanager.scheduling.records import JobChanged
from jobmanager.scheduling.slot import Slot
from jobmanager.scheduling.slot_pool import SlotPool
from jobmanager.scheduling.streaming.coordinator import CheckpointCoordinator
from jobmanager.scheduling.streaming.descriptors import StreamDescriptors
from jobmanager.scheduling.streaming.failover import StreamFailover
from jobmanager.scheduling.streaming.gauges import Gauges
from jobmanager.scheduling.streaming.slots import StreamSlots
from slotyard.runner import events
from slotyard.states import JobState, Reason, TaskState

START_PATIENCE: Final = 0.2
"""With fewer slots than it would like, a round starts once no more have come for this long."""
GROWTH_PATIENCE: Final = 1.0
"""Likewise for a running job, since nodes tend to come in bursts."""
IN_PLACE_PATIENCE: Final = 3.0
_NOTICES: Final["msgspec.msgpack.Decoder[events.Notice]"] = msgspec.msgpack.Decoder(events.Notice)


class _Phase(Enum):
    PREPARING = auto()
    ADOPTING = auto()
    """An earlier JobManager's round may still be running."""
    WAITING = auto()
    EXECUTING = auto()
    ENDING = auto()
    OVER = auto()


class StreamingRun(DataflowRun):
    _descriptors_type = StreamDescriptors
    _failover_type = StreamFailover
    _descriptors: StreamDescriptors
    _failover: StreamFailover

    def __init__(
        self, graph: ExecutionGraph, holdings: Holdings, stop: Callable[[JobState, str, Now], None]
    ) -> None:
        super().__init__(graph, holdings, stop)
        assert self._layout.plan.streaming
        self._plan = self._layout.plan.streaming
        self._topology = topology = self._layout.topology
        self.gauges = Gauges(topology)
        self.coordinator = CheckpointCoordinator(
            graph, topology, self._plan, holdings.context, self._fail, self._checkpointed
        )
        self._slots = StreamSlots(self._launcher)
        self._phase = _Phase.PREPARING
        self._round: list[Slot] = []
        self._unjournalled = 0
        self._growing_since = self._settled_at = 0.0
        self._rescale_cause = ""
        self._hurried = False
        """The slots at hand were chosen before the last round ended."""
        self._deadlines: dict[Slot, float] = {}

    @property
    def has_timer(self) -> bool:
        return True

    @property
    def waiting(self) -> bool:
        is_narrow = self._phase is _Phase.EXECUTING and len(self._round) < desired_slots(self._wishes())
        return is_narrow or super().waiting

    @property
    def width(self) -> int:
        return len(self._round)

    @property
    def resizing(self) -> bool:
        settled = (
            self._phase is _Phase.EXECUTING and self.gauges.ready and len(self._holdings.slots) == self.width
        )
        return not self.done and not (
            settled and self._topology.parallelism == [each.upper for each in self._wishes()]
        )

    def why_no_savepoint(self) -> str:
        if self._graph.stopping or self._graph.stream.ending.is_final:
            return "it is ending"
        if self._phase in (_Phase.PREPARING, _Phase.WAITING) and not self._holdings.slots:
            return "it is waiting for slots"
        return ""

    def pool(self, number: int) -> SlotPool:
        return self._slots.pool(number)

    def limit_slots(self, vertex: int, count: int) -> None:
        """Its bounds are read from its vertices."""

    def will_give_up(self, slot: Slot, now: Now) -> bool:
        """Whether it empties a preempted slot by itself, at a checkpoint."""
        if slot in self._round:
            self._deadlines.setdefault(slot, now.steady + self._plan.grace)
        return slot in self._round

    def hear(self, slot: Slot, event: SlotEvent, now: Now) -> None:
        lead = next(iter(slot.executions.values()), None)
        if lead is None or lead.attempt != event.attempt or lead.state is TaskState.CANCELING:
            return
        try:
            notice = _NOTICES.decode(event.data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return  # User code can write to any descriptor of its runner.
        if isinstance(notice, events.Progress):
            for gauge in notice.gauges:
                self._note(slot, gauge, now)
        elif not isinstance(notice, events.Acknowledged) or self._execution_in(slot, notice):
            self.coordinator.hear(notice, now)

    def advance(self, now: Now) -> None:
        if self._holdings.recovering:
            return
        for pool in self._launcher.pools:
            pool.offer_back(False, now)
        self._follow_round(now)
        self._launcher.release_outgrown(now)
        if self._phase is not _Phase.EXECUTING:
            self._growing_since = self._settled_at = now.steady
        if self._phase is _Phase.WAITING:
            self._launch(now)
            if not self._holdings.slots:
                self.coordinator.refuse_savepoints("it is waiting for slots")
        elif self._phase is _Phase.EXECUTING:
            self._enforce_deadlines(now)
            if (context := self._holdings.context).drained and not self._holdings.held:
                nodes = context.rm.home.books.nodes.by_id.values()
                self._slots.leave_drained_nodes(sufficient_slots(self._wishes()), nodes)
            self.coordinator.advance(
                self.gauges.ready and not self._failover.pending, self._ending_wanted(now), now
            )
        if self._phase in (_Phase.PREPARING, _Phase.OVER):
            super().advance(now)
            return
        wishes = self._wishes()
        self._slots.release_needless(
            sufficient_slots(wishes), desired_slots(wishes), self._is_deployed(), now
        )
        self._declare(now)

    def _declare(self, now: Now) -> None:
        if (
            self._phase in (_Phase.PREPARING, _Phase.OVER)
            or not self._graph.running
            or self._graph.stream.ending.is_final
        ):
            self._slots.ask_for_no_gang()
            super()._declare(now)
        elif not self._holdings.recovering:
            wishes = self._wishes()
            self._slots.declare(sufficient_slots(wishes), desired_slots(wishes), self._is_deployed())

    def _is_deployed(self) -> bool:
        return any(slot.executions for slot in self._holdings.slots.values())

    def _wishes(self) -> list[Wish]:
        plan, own = self._layout.plan, self._layout.prepare.plan.label.throttle
        uppers = [min(each or own, self._graph.stream.key_groups or each or own) for each in plan.parallelism]
        return [
            Wish(min(plan.bounds.least, upper) if self._plan.adaptive else upper, upper) for upper in uppers
        ]

    def _restore_operators(self, attempts: Sequence[Sequence[EndedAttempt]], now: Now) -> None:
        state = self._graph.stream
        if state.parallelism:
            ended = {
                each[-1].subtask: TaskState(each[-1].state)
                for each in attempts
                if each[-1].number == state.round
            }
            self._open(state.parallelism, ended, now)
            self._phase = _Phase.ADOPTING

    def _keep(self, subtask: int, node: str, produced: Produced, now: Now) -> None:
        if produced.start and subtask in self._layout.prepare.subtasks:
            self._descriptors.prepared = produced.start
            self._graph.stream = replace(self._graph.stream, key_groups=produced.start.key_groups)

    def _on_result(self, execution: Execution, node: str, produced: Produced, now: Now) -> None:
        if not self._layout.is_operator(execution.subtask):
            super()._on_result(execution, node, produced, now)

    def _start_operators(self, now: Now) -> None:
        if self._phase is _Phase.PREPARING:
            self._phase = _Phase.ENDING
        elif self._graph.stream.ending.is_final and not any(chain.live for chain in self._layout.chains):
            # The commit may be running, and has to be adopted.
            self._phase = _Phase.OVER
            self._schedule(self._layout.commit, now)
        self._holdings.context.wake(self._graph.id)

    def _follow_round(self, now: Now) -> None:
        if self._graph.stopping:
            self._end_round("the job is ending", _Phase.OVER)
            self.coordinator.refuse_savepoints("the job is ending")
        if self._phase is _Phase.ADOPTING:
            self._adopt(now)
        if self._phase is _Phase.EXECUTING and (self._failover.pending or not self._is_deployed()):
            self._hurried = not self._failover.pending
            self._end_round(f"the job had to restart, since {self._failover.last_break}", _Phase.ENDING)
        if self._phase is _Phase.ENDING and not (
            self._failover.pending or self._is_deployed() or self.coordinator.busy
        ):
            self._next_round(now)

    def _adopt(self, now: Now) -> None:
        chains, self._phase = self._layout.chains, _Phase.ENDING
        broken = any(
            chain.counts[state]
            for chain in chains
            for state in (TaskState.SCHEDULED, TaskState.FAILED, TaskState.CANCELED)
        )
        if self._failover.pending or not self._is_deployed():
            return
        if broken:
            self._failover.last_break = "some of its tasks did not outlast the JobManager"
            self._failover.restart([chains[0].plan.first], 0, now)
        else:
            self._round, self._phase = (
                [each for each in self._holdings.slots.values() if each.executions],
                _Phase.EXECUTING,
            )
            self._growing_since = self._settled_at = now.steady
            self.coordinator.round_began(self._round, True, now)

    def _end_round(self, why: str, phase: _Phase) -> None:
        self._phase, self._round, self._deadlines = phase, [], {}
        self.coordinator.round_ended(why)
        self.gauges.clear()

    def _next_round(self, now: Now) -> None:
        state = self._graph.stream
        if state.ending.is_final:
            self._failover.cancel_unstarted(
                [each for chain in self._layout.chains for each in chain.live.values()], now
            )
            self._phase = _Phase.OVER
            self.coordinator.refuse_savepoints("the job is ending")
            self._journal.after_commit(lambda now: self._schedule(self._layout.commit, now))
        else:
            self._graph.stream = replace(
                state, round=state.round + 1, ending=Ending.NONE, restored_from=self._descriptors.start.path
            )
            self._phase, wishes = _Phase.WAITING, self._wishes()
            self._plan_round(fit(wishes, len(self._slots.idle())) or [each.upper for each in wishes], now)

    def _plan_round(self, parallelism: Sequence[int], now: Now) -> None:
        """The journal has a round before any of it is deployed, so that a later JobManager can adopt it."""

        def journalled(now: Now) -> None:
            self._unjournalled -= 1
            self._holdings.context.wake(self._graph.id)

        self._graph.stream = replace(self._graph.stream, parallelism=tuple(parallelism))
        self._open(parallelism, {}, now)
        self._unjournalled += 1
        self._journal.write(JobChanged(self._graph.summary()))
        self._journal.after_commit(journalled)

    def _open(self, parallelism: Sequence[int], ended: Mapping[int, TaskState], now: Now) -> None:
        layout, launcher = self._layout, self._launcher
        self._topology.parallelism[:] = parallelism
        self._descriptors.rescaled()
        for subtask in list(filter(layout.is_operator, self._failover.ended)):
            del self._failover.ended[subtask]
        for chain, count in zip(layout.chains, parallelism, strict=True):
            chain.reopen(count, self._graph.stream.round, ended, now.wall)
        launcher.together = {}
        for members in share_slots(self._topology, layout.everything()):
            if bundle := list(filter(None, (self._graph.vertex_of(each).live.get(each) for each in members))):
                self._graph.transition_tasks(bundle, TaskState.SCHEDULED, now.wall)
                launcher.together[members[0]] = bundle

    def _launch(self, now: Now) -> None:
        wishes, idle, steady = self._wishes(), self._slots.idle(), self._slots.steady_for(now)
        parallelism = fit(wishes, len(idle))
        if parallelism is None or not (
            len(idle) >= desired_slots(wishes) or self._hurried or steady >= START_PATIENCE
        ):
            return
        if parallelism != self._topology.parallelism:
            self._plan_round(parallelism, now)
        elif not self._unjournalled:
            bundles, self._launcher.together = list(self._launcher.together.values()), {}
            self._round, self._phase, self._hurried = idle[: len(bundles)], _Phase.EXECUTING, False
            self._launcher.deploy(list(zip(self._round, bundles, strict=True)), {}, now)
            self.coordinator.round_began(self._round, False, now)

    def _ending_wanted(self, now: Now) -> Ending:
        if self.gauges.drained:
            return Ending.DRAINED
        wishes, steady = self._wishes(), self._slots.steady_for(now)
        kept = sum(map(will_stay, self._round))
        count = kept + len(self._slots.idle())
        parallelism = fit(wishes, count)
        if kept < self.width:
            self._rescale_cause = _why_slots_go(self._round)
        elif self._holdings.held:
            return Ending.NONE  # The next round could not start.
        elif self._cannot_grow_in_place(now):
            self._rescale_cause = "a slot could not grow where it was"
        elif parallelism is None or parallelism == self._topology.parallelism:
            return Ending.NONE
        elif count >= desired_slots(wishes) or steady >= GROWTH_PATIENCE:
            width, wanted = max(parallelism), desired_slots(wishes)
            short = f", of the {wanted} that it wants" * (width < wanted)
            self._rescale_cause = f"from a parallelism of {self.width} to {width}{short}"
        else:
            return Ending.NONE
        return Ending.RESCALE

    def _cannot_grow_in_place(self, now: Now) -> bool:
        """Such a slot is replaced by a larger one once it is empty."""
        if not any(slot.allocation and slot.allocation.growth for slot in self._round):
            self._growing_since = now.steady
        return now.steady - self._growing_since > IN_PLACE_PATIENCE

    def _enforce_deadlines(self, now: Now) -> None:
        if self.gauges.ready and not self._graph.stream.ending:
            self._settled_at = now.steady
        elif now.steady - self._settled_at > self._plan.timeout:
            what = "commit their output and end" if self._graph.stream.ending else "restore their state"
            self._fail(f"its tasks did not {what} within the checkpoint timeout", now)
            return
        for slot in [slot for slot, deadline in self._deadlines.items() if now.steady >= deadline]:
            self._deadlines[slot] = now.steady + GROWTH_PATIENCE  # The order may be lost with a connection.
            stop = CancelTasks(slot.id, list(slot.executions)[:1], True, Reason.PREEMPTED, slot.preemption)
            slot.gateway.send(stop, now.steady)

    def _note(self, slot: Slot, gauge: events.Gauge, now: Now) -> None:
        if execution := self._execution_in(slot, gauge):
            if execution.state is not TaskState.RUNNING:
                self._graph.transition_tasks([execution], TaskState.RUNNING, now.wall)
            if self.gauges.note(execution.subtask, gauge):
                self._holdings.context.wake(self._graph.id)

    def _execution_in(self, slot: Slot, named: events.Gauge | events.Acknowledged) -> Execution | None:
        topology = self._topology
        if 0 <= named.vertex < len(topology.firsts) and 0 <= named.index < topology.parallelism[named.vertex]:
            return slot.executions.get(topology.firsts[named.vertex] + named.index)
        return None

    def _checkpointed(self, now: Now) -> None:
        state = replace(self._graph.stream, late=self.gauges.late, bad=self.gauges.bad)
        if state.ending is Ending.RESCALE:
            state = replace(state, rescales=state.rescales + 1, last_rescale=self._rescale_cause)
        self._graph.stream = state
        self._failover.forgive()

    def _fail(self, message: str, now: Now) -> None:
        running = (each for slot in self._round for each in slot.executions.values())
        if not self._failover.pending and self._graph.running and (execution := next(running, None)):
            self._failover.fail_round(execution, message, now)
            self._journal.after_commit(lambda _: self._holdings.context.wake(self._graph.id))


def _why_slots_go(slots: Sequence[Slot]) -> str:
    drained = (f"node {each.node} was drained" for each in slots if each.gateway.instance.drain)
    return next(
        (each.preemption for each in slots if each.preemption), next(drained, "a slot was taken back")
    )
