"""Releases a job's steps as those before them finish, and ends whatever depends on a failure."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from jobmanager.execution.attempt import Detail
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.regions import Regions
from jobmanager.execution.strategies import Batch, strategy_named
from jobmanager.execution.topology import Pattern, Topology
from jobmanager.scheduling.context import Context
from jobmanager.scheduling.events import Now
from jobmanager.scheduling.ledger import End
from jobmanager.scheduling.records import JobChanged
from jobmanager.scheduling.stage import Stage
from slotyard.scheduler_names import Strategy
from slotyard.states import Reason, TaskState


class Dependencies:
    def __init__(
        self, graph: ExecutionGraph, stages: Sequence[Stage], context: Context, rouse: Callable[[Stage], None]
    ) -> None:
        plan = graph.plan
        self._graph = graph
        self._stages = stages
        self._context = context
        self._rouse = rouse
        self._topology = topology = Topology([len(each.subtasks) for each in plan.vertices], plan.edges)
        self._strategy = strategy_named(plan.strategy, topology, Regions(topology))
        self._paired = {
            number
            for number, edge in enumerate(plan.edges)
            if edge.pattern is Pattern.POINTWISE and plan.strategy is not Strategy.LAZY_FROM_SOURCES
        }
        """The edges that are followed index by index."""
        self._doomed: list[int] = []
        for stage, outputs in zip(stages, topology.outputs, strict=True):
            if outputs:
                stage.vertex.add_listener(partial(self._on_transition, stage))
                stage.failover.given_up = self.given_up

    def start(self, finished: Iterable[int], now: Now) -> None:
        self._release(self._strategy.start(finished), now)

    def given_up(self, subtask: int, now: Now) -> None:
        """Ending a dependent task brings its own dependents here, so they wait their turn."""
        self._doomed.append(subtask)
        if len(self._doomed) == 1:
            skipped = [self._skip_dependents(each, now) for each in self._doomed if not self._graph.stopping]
            self._doomed.clear()
            if any(skipped):
                self._context.journal.write(JobChanged(self._graph.summary()))

    def _on_transition(self, stage: Stage, subtasks: Collection[int], state: TaskState, at: float) -> None:
        if state is not TaskState.FINISHED:
            return
        if stage.gang:
            # A member that has finished runs again if another fails.
            if stage.vertex.counts[state] < stage.gang.size:
                return
            subtasks = stage.vertex.subtasks

        def journalled(now: Now) -> None:
            self._release([batch for each in subtasks for batch in self._strategy.finished(each)], now)

        self._context.journal.after_commit(journalled)

    def _release(self, batches: Sequence[Batch], now: Now) -> None:
        for batch in batches:
            number = self._topology.vertex_of(batch.subtasks[0])
            stage = self._stages[number]
            if self._paired.isdisjoint(self._topology.inputs[number]):
                stage.release_all(now)
            else:
                stage.release(batch.subtasks, now)
            self._rouse(stage)

    def _skip_dependents(self, subtask: int, now: Now) -> bool:
        """Says whether that took a whole step."""
        changed = False
        plan = self._graph.vertex_of(subtask).plan
        task = f"{plan.label.name}:{plan.index_of(subtask)}" if len(plan.subtasks) > 1 else plan.label.name
        message = f"it depends on {task}, which did not finish"
        for group in self._topology.written_by(subtask):
            number = self._topology.edges[group.edge].consumer
            stage = self._stages[number]
            if group.edge not in self._paired:
                changed |= self._skip_whole(number, message, now)
            elif execution := stage.vertex.claim(group.consumers.start):
                detail = Detail(Reason.DEPENDENCY_FAILED, message, unstarted=True)
                stage.failover.end(execution, End(detail, "", None, now.wall), now)
        return changed

    def _skip_whole(self, first: int, message: str, now: Now) -> bool:
        pending, changed = [first], False
        while pending:
            vertex = self._graph.vertices[number := pending.pop()]
            if vertex.untouched_state is TaskState.CREATED:
                vertex.skipped, changed = vertex.skipped or message, True
                vertex.transition_untouched(TaskState.CANCELED, now.wall)
                pending += (self._topology.edges[edge].consumer for edge in self._topology.outputs[number])
        return changed
