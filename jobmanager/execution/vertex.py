"""A vertex and the attempts of its subtasks.

A subtask of an array is only a number in a range until it is about to run, and is forgotten once it has
ended, so a vertex costs memory in proportion to what is in flight.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence

from jobmanager.execution import transitions
from jobmanager.execution.attempt import Execution
from jobmanager.execution.plan import VertexPlan
from jobmanager.execution.subtask_set import SubtaskSet
from slotyard.attempt_id import attempt_id, attempt_number
from slotyard.states import ENDED, TaskState

TaskListener = Callable[[Collection[int], TaskState, float], None]
"""Hears that these subtasks entered this state at this time."""


class ExecutionJobVertex:
    def __init__(self, plan: VertexPlan, epoch: int, at: float, opened: bool = True) -> None:
        """One that is not `opened` has no subtasks yet."""
        self.plan = plan
        self.subtasks = plan.subtasks if opened else plan.subtasks[:0]
        self.cuts: list[int] = []
        """Where its parallelism was decided at run time: the subpartitions that each subtask begins with."""
        self.skipped = ""
        """Why its untouched subtasks will never run, if something that they depend on has failed."""
        self.counts = dict.fromkeys(TaskState, 0)
        """Subtasks by the state of their latest attempt."""
        self.live: dict[int, Execution] = {}
        """By subtask, the attempts that have not ended."""
        self.untouched = SubtaskSet(self.subtasks)
        """Subtasks that have no Execution yet. They all share one state."""
        self.untouched_state = TaskState.CREATED
        self.counts[TaskState.CREATED] = len(self.untouched)
        self._untouched_timestamps = {TaskState.CREATED: at}
        self._ready: OrderedDict[int, Execution] = OrderedDict()
        self.outgrown: OrderedDict[int, Execution] = OrderedDict()
        """Those that wait for a slot with more memory, in a line of their own."""
        self._epoch = epoch
        self._listeners: list[TaskListener] = []

    def add_listener(self, listener: TaskListener) -> None:
        self._listeners.append(listener)

    @property
    def waiting(self) -> int:
        """Subtasks that are ready and have no slot, but for the outgrown."""
        return len(self._ready) + (len(self.untouched) if self.untouched_state is TaskState.SCHEDULED else 0)

    @property
    def unfinished(self) -> int:
        return len(self.live) + (0 if self.untouched_state in ENDED else len(self.untouched))

    def transition(self, batch: Sequence[Execution], state: TaskState, at: float) -> None:
        """Checks the table, stamps the time and tells the listeners. Nothing else assigns a task's state."""
        if not batch:
            return
        counts, table = self.counts, transitions.TASK
        for execution in batch:
            if state not in table[execution.state]:
                raise transitions.IllegalTransition(f"task {execution.subtask}: {execution.state} -> {state}")
            counts[execution.state] -= 1
            execution.state = state
            execution.timestamps[state] = at
        counts[state] += len(batch)
        subtasks = [execution.subtask for execution in batch]
        if state in ENDED:
            for subtask in subtasks:
                del self.live[subtask]
        for listener in self._listeners:
            listener(subtasks, state, at)

    def transition_untouched(self, state: TaskState, at: float) -> None:
        """The same, in one step, for all subtasks that have no Execution."""
        if state not in transitions.TASK[self.untouched_state]:
            raise transitions.IllegalTransition(f"tasks: {self.untouched_state} -> {state}")
        self.counts[self.untouched_state] -= len(self.untouched)
        self.counts[state] += len(self.untouched)
        self.untouched_state = state
        self._untouched_timestamps[state] = at
        for listener in self._listeners if self.untouched else ():
            listener(self.untouched, state, at)

    def open(self, count: int) -> None:
        """Gives it this many subtasks, in CREATED."""
        self.subtasks = self.plan.subtasks[:count]
        self.untouched, self.untouched_state = SubtaskSet(self.subtasks), TaskState.CREATED
        self.counts[TaskState.CREATED] = count

    def add_calls(self, calls: Sequence[tuple[int, bytes | None, bytes]], at: float) -> list[Execution]:
        """Gives an open vertex a subtask for each (number, arguments, callee)."""
        attempt = attempt_id(self._epoch, 0)
        batch = [Execution(subtask, attempt, arguments, callee, at) for subtask, arguments, callee in calls]
        self.live.update([(execution.subtask, execution) for execution in batch])
        self.counts[TaskState.CREATED] += len(batch)
        return batch

    def next_attempt(self, ended: Execution, at: float) -> Execution:
        """Replaces an attempt that has ended with a new one, in CREATED."""
        attempt = attempt_id(self._epoch, attempt_number(ended.attempt) + 1)
        execution = self.live[ended.subtask] = Execution(
            ended.subtask, attempt, ended.arguments, ended.callee, at
        )
        execution.failures, execution.losses = ended.failures, ended.losses
        execution.memory = ended.memory
        self.counts[ended.state] -= 1
        self.counts[TaskState.CREATED] += 1
        return execution

    def start_over(self, number: int, ended: Mapping[int, TaskState], at: float) -> list[Execution]:
        """Gives every subtask a new attempt of this number, in CREATED, unless it has ended already."""
        assert not self.live, "an attempt has not ended"
        attempt = attempt_id(self._epoch, number)
        self.untouched = SubtaskSet(range(0))
        self.counts = dict.fromkeys(TaskState, 0)
        for subtask in self.subtasks:
            self.counts[ended.get(subtask, TaskState.CREATED)] += 1
            if subtask not in ended:
                self.live[subtask] = Execution(subtask, attempt, self.plan.arguments_of(subtask), b"", at)
        return list(self.live.values())

    def reopen(self, count: int, number: int, ended: Mapping[int, TaskState], at: float) -> None:
        """Starts over with this many subtasks. Attempts that were never deployed are dropped."""
        assert not any(each.allocation for each in self.live.values()), "an attempt has not ended"
        self.live.clear()
        self.subtasks = self.plan.subtasks[:count]
        self.start_over(number, ended, at)

    def in_line(self) -> list[int]:
        """The subtasks that `waiting` counts."""
        return [*self._ready, *(self.untouched if self.untouched_state is TaskState.SCHEDULED else ())]

    def forget(self, execution: Execution) -> None:
        """Drops a call that has no slot, as if it had never been sent."""
        del self.live[execution.subtask]
        self.counts[execution.state] -= 1

    def make_ready(self, batch: Sequence[Execution], at: float, first: bool = False) -> None:
        """Moves attempts to SCHEDULED, behind those that wait or ahead of them."""
        self.transition(batch, TaskState.SCHEDULED, at)
        self.put_in_line(batch, first)

    def put_in_line(self, batch: Sequence[Execution], first: bool) -> None:
        if outgrown := {execution.subtask: execution for execution in batch if execution.memory}:
            self.outgrown.update(outgrown)
            batch = [execution for execution in batch if not execution.memory]
        self._ready.update([(execution.subtask, execution) for execution in batch])
        for execution in reversed(batch) if first else ():
            self._ready.move_to_end(execution.subtask, last=False)

    def next_must_run_alone(self) -> bool:
        """A task that has lost a node may be what killed it, so none is queued with it."""
        return bool(self._ready) and next(iter(self._ready.values())).losses > 0

    @property
    def next_memory(self) -> int:
        """What the slot of the first task that has outgrown its memory must have."""
        return next(iter(self.outgrown.values())).memory if self.outgrown else 0

    def take(self, count: int, byte_budget: int) -> list[Execution]:
        """Takes up to `count` waiting attempts out of the line, and stops once they pass the budget."""
        if self.next_must_run_alone():
            return [self._ready.popitem(last=False)[1]]
        batch: list[Execution] = []
        callee = None
        for execution in self._ready.values():
            if len(batch) == count or byte_budget <= 0 or execution.losses:
                break
            batch.append(execution)
            byte_budget -= len(execution.arguments or b"")
            if execution.callee is not callee:
                callee = execution.callee
                byte_budget -= len(callee)
        for execution in batch:
            del self._ready[execution.subtask]
        if self.untouched_state is TaskState.SCHEDULED:
            while self.untouched and len(batch) < count and byte_budget > 0:
                fresh = [self._materialize(each) for each in self.untouched.take(min(16, count - len(batch)))]
                byte_budget -= sum(len(execution.arguments or b"") for execution in fresh)
                batch += fresh
        return batch

    def claim(self, subtask: int) -> Execution | None:
        """The subtask's attempt, out of the line if it was waiting. None if it has ended or is unknown."""
        if self.untouched_state not in ENDED and self.untouched.discard(subtask):
            return self._materialize(subtask)
        self._ready.pop(subtask, None)
        self.outgrown.pop(subtask, None)
        return self.live.get(subtask)

    def restore_ended(self, subtasks: Sequence[int], counts: dict[TaskState, int]) -> None:
        """Before scheduling starts: takes out the subtasks, in rising order, that the journal shows ended."""
        self.untouched = SubtaskSet(self.subtasks, without=subtasks)
        self.counts.update(counts)
        self.counts[TaskState.CREATED] = len(self.untouched)

    def restore_attempt(self, subtask: int, number: int, state: TaskState) -> Execution:
        """Likewise for one subtask, whose latest attempt is in CREATED or has ended."""
        self.untouched.discard(subtask)
        execution = self._materialize(subtask)
        execution.attempt, execution.state = attempt_id(self._epoch, number), state
        self.counts[TaskState.CREATED] -= 1
        self.counts[state] += 1
        return self.live.pop(subtask) if state in ENDED else execution

    def _materialize(self, subtask: int) -> Execution:
        execution = self.live[subtask] = Execution(
            subtask, attempt_id(self._epoch, 0), self.plan.arguments_of(subtask), b"", 0
        )
        execution.state, execution.timestamps = self.untouched_state, dict(self._untouched_timestamps)
        return execution
