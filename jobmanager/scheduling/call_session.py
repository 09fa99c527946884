"""An Executor's side of its job: takes its calls, withdraws them, and notices when it has gone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from jobmanager.execution.attempt import Execution
from jobmanager.execution.vertex import ExecutionJobVertex
from jobmanager.scheduling.call_ledger import CallLedger
from jobmanager.scheduling.events import Now
from slotyard.attempt_id import attempt_number
from slotyard.states import ENDED, TaskState

CLIENT_GRACE: Final = 30.0
"""Seconds without a connection after which a client is gone, and its calls with it."""


@dataclass(slots=True, eq=False)
class Withdrawal:
    """A request to cancel calls unless they have started. It is decided once their nodes have answered."""

    undecided: set[int]
    withdrawn: list[int] = field(default_factory=list)


class CallSession:
    def __init__(self, vertex: ExecutionJobVertex, now: Now) -> None:
        self.ledger = CallLedger()
        self.closed = False
        self.recovered = False
        self.detached_since: float | None = now.steady
        self._vertex = vertex
        self._withdrawals: list[Withdrawal] = []
        vertex.add_listener(self._on_transition)

    def attach(self) -> None:
        self.detached_since = None
        self.ledger.rewind()
        self.ledger.started = [
            call for call, execution in self._vertex.live.items() if execution.state is TaskState.RUNNING
        ]

    def detach(self, now: Now) -> None:
        self.detached_since = now.steady

    def client_is_gone(self, now: Now) -> bool:
        return self.detached_since is not None and now.steady - self.detached_since > CLIENT_GRACE

    def restore_counts(self, answered: Mapping[TaskState, int]) -> None:
        """Calls are not journalled, so after a restart only the client knows how many have ended."""
        if self.recovered:
            self._vertex.counts.update(
                {state: answered.get(state, 0) for state in TaskState if state in ENDED}
            )

    def add(self, calls: Sequence[tuple[int, bytes, bytes]], now: Now) -> None:
        """Takes (number, arguments, callee) in rising order. A call that was adopted joins its attempt."""
        ledger, live = self.ledger, self._vertex.live
        ledger.next_call = calls[-1][0] + 1
        if self.recovered:
            for number, arguments, callee in calls:
                if number in live:
                    live[number].arguments, live[number].callee = arguments, callee
            calls = [call for call in calls if call[0] not in live and call[0] not in ledger.answered_early]
        self._vertex.make_ready(self._vertex.add_calls(calls, now.wall), now.wall)

    def adopt(self, call: int, now: Now) -> Execution | None:
        """An attempt for a call that a node reports and the client has not sent again yet."""
        if call < self.ledger.next_call or call in self.ledger.answered_early:
            return None
        batch = self._vertex.add_calls([(call, None, b"")], now.wall)
        self._vertex.transition(batch, TaskState.SCHEDULED, now.wall)
        return batch[0]

    def begin_withdrawal(self, calls: Sequence[int]) -> tuple[Withdrawal, list[Execution]]:
        """Marks those of the calls that are not known to have started."""
        candidates = [
            execution
            for call in dict.fromkeys(calls)
            if (execution := self._vertex.live.get(call))
            and execution.state in (TaskState.SCHEDULED, TaskState.DEPLOYING)
            and attempt_number(execution.attempt) == 0
        ]
        for execution in candidates:
            execution.withdrawn = True
        withdrawal = Withdrawal({execution.subtask for execution in candidates})
        if candidates:
            self._withdrawals.append(withdrawal)
        return withdrawal, candidates

    def _on_transition(self, calls: Collection[int], state: TaskState, at: float) -> None:
        if state is TaskState.RUNNING:
            self.ledger.started += calls
        if self._withdrawals and state not in (TaskState.SCHEDULED, TaskState.DEPLOYING):
            # A stopped call passes through CANCELING, so one that goes straight to CANCELED never ran.
            for withdrawal in self._withdrawals:
                decided = withdrawal.undecided.intersection(calls)
                withdrawal.undecided -= decided
                if state is TaskState.CANCELED:
                    withdrawal.withdrawn += decided
            self._withdrawals = [withdrawal for withdrawal in self._withdrawals if withdrawal.undecided]
