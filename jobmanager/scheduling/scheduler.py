"""The default scheduler: runs one job from its first ask to its final state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Final

from jobmanager.core.explain import Explanation
from jobmanager.core.resizing import Change
from jobmanager.execution.attempt import Execution
from jobmanager.execution.graph import ExecutionGraph, JobSummary
from jobmanager.execution.plan import JobId, JobPlan
from jobmanager.scheduling.call_session import CLIENT_GRACE, CallSession, Withdrawal
from jobmanager.scheduling.context import Context
from jobmanager.scheduling.deployer import Deployer
from jobmanager.scheduling.events import Now
from jobmanager.scheduling.failover import Failover
from jobmanager.scheduling.gang import Gang
from jobmanager.scheduling.gateway import CancelTasks, SetTimeLimit
from jobmanager.scheduling.ledger import JournalLedger, Ledger
from jobmanager.scheduling.records import JobChanged, LogWritten
from jobmanager.scheduling.slot import Slot, SlotState
from jobmanager.scheduling.slot_pool import SlotPool
from jobmanager.scheduling.slot_reports import SlotReports
from jobmanager.scheduling.slot_source import SlotSource
from jobmanager.scheduling.strategy import PipelinedRegionStrategy, SchedulingStrategy
from slotyard.resources import MEMORY
from slotyard.states import ENDED, JobState, Reason, TaskState

_STOPPING: Final = {JobState.FAILING: JobState.FAILED, JobState.CANCELLING: JobState.CANCELED}


class DefaultScheduler:
    """Events change the graph and wake the job. `declare_needs` and `advance` then act, in the next step."""

    def __init__(self, job: JobId, plan: JobPlan, context: Context, source: SlotSource, now: Now) -> None:
        self.graph = ExecutionGraph(job, plan, context.epoch, now.wall, source.queue)
        self.vertex = self.graph.vertex
        self.pool = SlotPool(job, plan, context, source)
        self.strategy: SchedulingStrategy = PipelinedRegionStrategy(self.vertex)
        self.calls = CallSession(self.vertex, self.strategy, now) if plan.vertex.indexes is None else None
        journalled = JournalLedger(job, context.journal)
        self.ledger: Ledger = self.calls.ledger if self.calls else journalled
        self._deployer = Deployer(self.graph, self.pool, context.journal)
        self.gang: Gang | None = None
        if plan.label.gang:
            self.gang = Gang(self.graph, self.strategy, journalled, context, self.pool, self._deployer)
        self.failover = self.gang or Failover(self.graph, self.strategy, self.ledger, context, source)
        self.reports = SlotReports(self.vertex, self.pool, self.failover, self.ledger)
        self._context = context
        self._all_told_to_stop = False

    @property
    def ended(self) -> bool:
        return self.graph.state in ENDED

    @property
    def stopping(self) -> bool:
        return self.graph.state in _STOPPING

    @property
    def has_timer(self) -> bool:
        """Whether time alone can change something."""
        return self.pool.has_idle or (self.calls is not None and self.calls.detached_since is not None)

    def summary(self) -> JobSummary:
        return self.graph.summary()

    def wake(self) -> None:
        self._context.wake(self.graph.id)

    def start(self, now: Now) -> None:
        if self.graph.state is JobState.CREATED or self.graph.state is JobState.RESTARTING:
            self.graph.transition(JobState.RUNNING, now.wall)
        self.strategy.start(now.wall)
        self.wake()

    def cancel(self, why: str, now: Now) -> None:
        if not self.ended and self.graph.state is not JobState.CANCELLING:
            self._enter(JobState.CANCELLING, why, now)

    def cancel_tasks(self, subtasks: Sequence[int], now: Now) -> None:
        claimed = (self.vertex.claim(subtask) for subtask in dict.fromkeys(subtasks))
        self._cancel([execution for execution in claimed if execution], True, now)

    def resize(self, change: Change, parallelism: int, time_limit: float, now: Now) -> None:
        """Takes a resize that the core has nothing against. A parallelism or time limit of 0 stays."""
        plan, application = self.graph.plan, self.pool.source.application
        assert application
        resources, throttle = change.applied_to(plan.vertex.resources), parallelism or plan.vertex.throttle
        self.vertex.plan = replace(plan.vertex, resources=resources, throttle=throttle)
        label = replace(
            plan.label,
            resources=dict(resources),
            parallelism=throttle,
            memory_max=plan.label.memory_max and max(plan.label.memory_max, resources[MEMORY]),
            time_limit=time_limit or plan.label.time_limit,
        )
        self.graph.plan = replace(plan, label=label, vertex=self.vertex.plan)
        self.pool.limit = throttle
        if change.names:
            self._context.rm.resize(application, change)
        self._context.journal.write(JobChanged(self.summary()))
        for slot in list(self.pool.slots.values()):
            if change.names and slot.allocation:
                # The next step does this too, but perhaps for a later commit than the job's record.
                self.pool.record(slot)
            if time_limit:
                self._context.journal.after_commit(partial(self.send_time_limit, slot))
            self.pool.refile(slot, now)
        self.wake()

    def send_time_limit(self, slot: Slot, now: Now) -> None:
        if (
            (seconds := self.graph.plan.label.time_limit)
            and slot.opened_by is not None
            and slot.id in self.pool.slots
        ):
            slot.gateway.send(SetTimeLimit(slot.id, seconds), now.steady)

    def memory_short(self, slot: Slot, limit: int) -> None:
        if slot.allocation and slot.allocation.in_force[MEMORY] == limit:
            self._context.rm.grow_memory(slot.allocation, self.graph.plan.label.memory_max)

    def preempt(self, slot: Slot, message: str, now: Now) -> None:
        """Stops the slot's task with the job's own signal and grace. The slot goes back once it is empty."""
        slot.preemption = message
        unsent = [each for each in slot.executions.values() if each.state is TaskState.SCHEDULED]
        self.reports.take_back(slot, unsent, now)
        if slot.executions:
            stop = CancelTasks(slot.id, list(slot.executions), True, Reason.PREEMPTED, message)
            slot.gateway.send(stop, now.steady)
        self.pool.refile(slot, now)

    def withdraw(self, calls: Sequence[int], now: Now) -> Withdrawal:
        assert self.calls
        withdrawal, candidates = self.calls.begin_withdrawal(calls)
        for execution in candidates:
            self.vertex.claim(execution.subtask)
        self._cancel(candidates, False, now)
        return withdrawal

    def slot_opened_on(self, node: str, directory: str) -> None:
        """Notes where an upload is unpacked, since the files that its tasks write stay there."""
        if self.graph.plan.label.code == "frozen" and self.graph.node_directories.get(node) != directory:
            self.graph.node_directories[node] = directory
            self._context.journal.write(JobChanged(self.summary()))

    def slot_gone(self, slot: Slot, lost_because: str | None, now: Now) -> None:
        """The slot is no longer on its node, which was lost or else started none of the slot's tasks."""
        batch = list(slot.executions.values())
        if lost_because is None:
            self.reports.take_back(slot, batch, now)
        else:
            self.reports.lose(slot, batch, lost_because, now)
        if self.calls and slot.opened_by is not None:
            self._context.journal.write(LogWritten(self.graph.id, 0, slot.id, 0, slot.node))
        self.pool.free(slot)

    def declare_needs(self, now: Now) -> None:
        """Stops the job if it should stop, and tells the core how many slots it could use."""
        max_fails, failed = self.graph.plan.max_fails, self.vertex.counts[TaskState.FAILED]
        if max_fails is not None:
            self.pool.depth_limit = min(self.pool.depth_limit, max(1, max_fails - failed))
            if failed > max_fails and not self.stopping:
                error = f"{self._failure_text()}; the rest were cancelled, as max-fails is {max_fails}"
                self._enter(JobState.FAILING, error if self.vertex.unfinished else self._failure_text(), now)
        if self.calls and self.calls.client_is_gone(now):
            self.cancel(f"its client has been gone for {CLIENT_GRACE:.0f} s", now)
        if self.vertex.waiting and not self.pool.slots and self.pool.source.exhausted:
            self.cancel("its allocation was taken away before it started", now)
        if self.stopping and not self._all_told_to_stop:
            self._stop_tasks(now)
        if self.gang:
            self.gang.reconsider(now)
        self._declare()

    def advance(self, now: Now) -> None:
        """Fills the slots, gives back those that are not needed, and ends the job when all is done."""
        self.pool.offer_back(bool(self.vertex.waiting or self.calls), now)
        if self._may_deploy():
            (self.gang.launch if self.gang else self._deployer.fill_slots)(now)
        if self.calls:
            self.calls.ledger.confirm(0, now)
        if self.pool.recovering:
            return
        done = not self.vertex.unfinished and (self.stopping or self.calls is None or self.calls.closed)
        if not (self.gang and self.gang.assembling):
            self.pool.release_idle(0 if done else self.vertex.plan.idle_timeout, now)
        self._declare()
        if done and not self.pool.slots:
            self._end(now)

    def explain(self) -> Explanation:
        waiting, throttle = self.vertex.waiting + len(self.vertex.outgrown), self.vertex.plan.throttle
        if self.pool.recovering:
            nodes = {slot.node for slot in self.pool.slots.values() if slot.state is SlotState.RECOVERING}
            return Explanation(
                "no-nodes", f"after a restart, waiting to hear from {', '.join(sorted(nodes))}"
            )
        application = self.pool.source.application
        if application and (explanation := self._context.rm.why_growth_waits(application)):
            return explanation
        if self.stopping or not waiting:
            return Explanation("not-waiting", f"the job is {self.graph.state}, and no task waits for a slot")
        if self.ledger.full:
            return Explanation("throttled", "the client has not taken the results that are ready")
        if explanation := self.pool.source.why_waiting():
            return Explanation(explanation.reason, explanation.message + self._earlier())
        if throttle and len(self.pool.slots) >= throttle:
            return Explanation("throttled", f"{waiting} tasks wait, since at most {throttle} may run at once")
        return Explanation("not-waiting", "its slots are granted, and its tasks are about to start")

    def _earlier(self) -> str:
        if self.gang and self.gang.last_break:
            return f"; earlier, {self.gang.last_break}"
        return f"; earlier, it was {self.graph.last_preemption}" if self.graph.preemptions else ""

    def _declare(self) -> None:
        # A task that is queued in a slot has no use for another until its node returns it.
        wanted = self.vertex.waiting + self.pool.in_use if self._may_deploy() else 0
        if self.graph.plan.label.memory_max:
            self.pool.source.attainable(self.gang.memory if self.gang else self.vertex.next_memory)
            if not self.gang:
                self.pool.declare_large(len(self.vertex.outgrown) if self._may_deploy() else 0)
        if self.gang and wanted:
            wanted = self.gang.size if self.gang.assembling else 0
        self.pool.declare(wanted)

    def _may_deploy(self) -> bool:
        return not (self.stopping or self.pool.recovering or self.ledger.full)

    def _stop_tasks(self, now: Now) -> None:
        if self.pool.recovering:
            # A task that seems to be waiting may be running on a node that has not reported.
            self._cancel(
                [execution for execution in self.vertex.live.values() if execution.allocation], True, now
            )
            return
        self.cancel_tasks(list(self.vertex.live), now)
        self.vertex.transition_untouched(TaskState.CANCELED, now.wall)
        self._all_told_to_stop = True

    def _cancel(self, batch: Sequence[Execution], stop_running: bool, now: Now) -> None:
        sent: defaultdict[int, list[Execution]] = defaultdict(list)
        for execution in batch:
            if execution.state in (TaskState.CREATED, TaskState.SCHEDULED):
                if slot := self.pool.slots.get(execution.allocation):
                    Deployer.unassign(slot, [execution])
                    self.pool.refile(slot, now)
                self.failover.cancel_unstarted([execution], now)
            elif execution.state is not TaskState.CANCELING:
                sent[execution.allocation].append(execution)
        for allocation, executions in sent.items():
            if stop_running:
                self.vertex.transition(executions, TaskState.CANCELING, now.wall)
            instruction = CancelTasks(allocation, [each.subtask for each in executions], stop_running)
            self.pool.slots[allocation].gateway.send(instruction, now.steady)
        self.wake()

    def _end(self, now: Now) -> None:
        counts = self.vertex.counts
        if not self.stopping and counts[TaskState.FAILED]:
            self.graph.transition(JobState.FAILING, now.wall, self._failure_text())
        elif not self.stopping and counts[TaskState.CANCELED] and self.calls is None:
            error = f"{counts[TaskState.CANCELED]:,} of {sum(counts.values()):,} tasks cancelled"
            self.graph.transition(JobState.CANCELLING, now.wall, error)
        if self.calls:
            self.calls.ledger.close(now)
        self._enter(_STOPPING.get(self.graph.state, JobState.FINISHED), None, now)
        self.pool.source.close()

    def _enter(self, state: JobState, error: str | None, now: Now) -> None:
        self.graph.transition(state, now.wall, error)
        self._context.journal.write(JobChanged(self.summary()))
        self.wake()

    def _failure_text(self) -> str:
        if self.gang:
            return self.gang.error
        failed, total = self.vertex.counts[TaskState.FAILED], sum(self.vertex.counts.values())
        causes = [group.message for group in self.graph.failures.groups()]
        if total == 1 and causes:
            return causes[0]
        cause = f"{', most often' if len(causes) > 1 else ''}: {causes[0]}" if causes else ""
        return f"{failed:,} of {total:,} tasks failed{cause}"
