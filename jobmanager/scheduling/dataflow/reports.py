"""Applies what a node says about a dataflow's slot, where its first attempt stands for them all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from jobmanager.execution.attempt import Detail, Execution
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.scheduling.dataflow.descriptors import Descriptors, read_failure
from jobmanager.scheduling.dataflow.failover import RegionFailover
from jobmanager.scheduling.dataflow.launcher import Bundle, Launcher
from jobmanager.scheduling.dataflow.results import Produced
from jobmanager.scheduling.deployer import Deployer
from jobmanager.scheduling.events import Attempts, Now, Outcomes
from jobmanager.scheduling.failover import lost_with_node
from jobmanager.scheduling.ledger import End
from jobmanager.scheduling.slot import Slot
from jobmanager.scheduling.slot_reports import end_at, held_in
from slotyard.runner.deployment import Failure, encode
from slotyard.states import Reason, TaskState


class BundleReports:
    def __init__(
        self,
        graph: ExecutionGraph,
        launcher: Launcher,
        failover: RegionFailover,
        descriptors: Descriptors,
        on_result: Callable[[Execution, str, Produced, Now], None],
    ) -> None:
        """`on_result` hears of a finished attempt, with its node, once the journal has it."""
        self._graph = graph
        self._launcher = launcher
        self._failover = failover
        self._descriptors = descriptors
        self._on_result = on_result

    def adopt(self, slot: Slot, subtask: int, attempt: int, now: Now) -> None:
        self._launcher.adopt(slot, subtask, attempt, now)

    def meant_by(self, slot: Slot, attempts: Attempts) -> Bundle:
        return list(slot.executions.values()) if held_in(slot, attempts) else []

    def started(self, slot: Slot, attempts: Attempts, at: float) -> None:
        bundle = [each for each in self.meant_by(slot, attempts) if each.state is TaskState.DEPLOYING]
        if bundle:
            restores = self._descriptors.restores_state(bundle)
            self._graph.transition_tasks(
                bundle, TaskState.INITIALIZING if restores else TaskState.RUNNING, at
            )

    def returned(self, slot: Slot, attempts: Attempts, now: Now) -> None:
        self.take_back(slot, self.meant_by(slot, attempts), now)
        slot.pool.refile(slot, now)

    def take_back(self, slot: Slot, batch: Sequence[Execution], now: Now) -> None:
        if not batch or not batch[0].timestamps.keys().isdisjoint(
            (TaskState.INITIALIZING, TaskState.RUNNING)
        ):
            self.lose(slot, batch, "it no longer has the task", now)
            return
        Deployer.unassign(slot, batch)
        is_wanted = batch[0].state is TaskState.DEPLOYING and self._graph.running
        if not (is_wanted and self._launcher.requeue(list(batch), now)):
            detail = Detail(Reason.CANCELED, f"it never started on node {slot.node}", unstarted=True)
            self._failover.bundle_ended(list(batch), End(detail, slot.node, None, now.wall), Failure(), now)

    def lose(self, slot: Slot, batch: Sequence[Execution], cause: str, now: Now) -> None:
        if batch:
            Deployer.unassign(slot, batch)
            end = _unlogged(lost_with_node(batch[0], slot.node, cause, now))
            self._failover.bundle_ended(list(batch), end, Failure(), now)

    def outcomes(self, slot: Slot, outcomes: Outcomes, now: Now) -> None:
        attempts = outcomes.attempts
        for row, (subtask, attempt) in enumerate(zip(attempts.subtasks, attempts.attempts, strict=True)):
            if bundle := self.meant_by(slot, Attempts(slot.id, [subtask], [attempt])):
                Deployer.unassign(slot, bundle)
                self._bundle_ended(slot, bundle, _unlogged(end_at(row, outcomes, slot.node)), now)
        slot.unacknowledged += 1
        self._failover.ledger.when_safe(partial(slot.pool.acknowledge, slot, outcomes.id))
        slot.pool.tasks_ended(slot, len(attempts.subtasks), sum(outcomes.ended) - sum(outcomes.started))

    def _bundle_ended(self, slot: Slot, bundle: Bundle, end: End, now: Now) -> None:
        failover = self._failover
        if end.detail.reason or bundle[0].subtask in failover.pending:
            failover.bundle_ended(bundle, end, read_failure(bundle, end.value), now)
            return
        if (report := self._descriptors.read_report(bundle, end.value)) is None:
            garbled = replace(end, detail=Detail(Reason.EXCEPTION, "its runner's report was garbled"))
            failover.bundle_ended(bundle, garbled, Failure(), now)
            return
        if report.warning:
            failover.remark(report.warning[:2000])
        self._graph.transition_tasks(bundle, TaskState.FINISHED, now.wall)
        for execution, result in zip(bundle, report.subtasks, strict=True):
            produced = Produced(execution.attempt, slot.gateway.instance.id, result.sizes, result.committable)
            if execution is bundle[0]:
                produced.collected, produced.splits, produced.start = (
                    end.detail.blob,
                    report.splits,
                    report.start,
                )
            failover.ended[execution.subtask] = execution
            failover.ledger.record(execution, end, True, encode(produced))
            failover.ledger.when_safe(partial(self._on_result, execution, slot.node, produced))


def _unlogged(end: End) -> End:
    """A dataflow's output is kept by runner."""
    return replace(end, detail=replace(end.detail, logged=False))
