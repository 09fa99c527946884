"""Where outcomes are made safe before their node may forget them: for commands, in the journal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Protocol

from jobmanager.execution.attempt import Detail, EndedAttempt, Execution
from jobmanager.execution.plan import JobId
from jobmanager.scheduling.events import Outcomes
from jobmanager.scheduling.records import AttemptsEnded, Continuation, JournalBuffer, LogWritten
from slotyard.attempt_id import attempt_number
from slotyard.states import TaskState

STDERR_TAILS_KEPT: Final = 1000
"""Failures of one job that keep the end of their standard error in the journal. The nodes have the logs."""


@dataclass(frozen=True, slots=True)
class End:
    """How one attempt ended, when it did not simply finish."""

    detail: Detail
    node: str
    started: float | None
    ended: float
    value: bytes = b""
    usage: tuple[int | None, float | None] = (None, None)
    """Peak memory and CPU seconds."""


class Ledger(Protocol):
    @property
    def full(self) -> bool:
        """No more tasks should start until it has caught up."""

    def finished(self, node: str, outcomes: Outcomes, rows: Sequence[int]) -> None:
        """Takes the attempts at these rows of the batch, which all finished."""

    def ended(self, execution: Execution, end: End, final: bool) -> None: ...

    def when_safe(self, continuation: Continuation) -> None:
        """Runs `continuation` once everything taken so far is safe."""


class JournalLedger:
    full = False

    def __init__(self, job: JobId, journal: JournalBuffer) -> None:
        self._job = job
        self._journal = journal
        self._tails = 0

    def finished(self, node: str, outcomes: Outcomes, rows: Sequence[int]) -> None:
        ended, offset, state = [], outcomes.clock_offset, TaskState.FINISHED.value
        for row in rows:
            subtask, number = outcomes.attempts.subtasks[row], attempt_number(outcomes.attempts.attempts[row])
            start, end = outcomes.started[row] + offset, outcomes.ended[row] + offset
            ended.append(
                EndedAttempt(
                    self._job,
                    subtask,
                    number,
                    state,
                    True,
                    node,
                    "",
                    "",
                    0,
                    "",
                    start,
                    end,
                    *outcomes.usage(row),
                )
            )
            if subtask in outcomes.details and outcomes.details[subtask].logged:
                self._journal.write(LogWritten(self._job, subtask, number, node))
        self._journal.write(AttemptsEnded(ended))

    def ended(self, execution: Execution, end: End, final: bool) -> None:
        self.record(execution, end, final)

    def record(
        self, execution: Execution, end: End, final: bool, value: bytes = b"", state: TaskState | None = None
    ) -> EndedAttempt:
        detail, number = end.detail, attempt_number(execution.attempt)
        self._tails += bool(detail.stderr)
        attempt = EndedAttempt(
            job=self._job,
            subtask=execution.subtask,
            number=number,
            state=(state or execution.state).value,
            final=final,
            node=end.node,
            reason=detail.reason,
            message=detail.message,
            exit_code=detail.exit_code,
            stderr=detail.stderr if self._tails <= STDERR_TAILS_KEPT else "",
            started=end.started,
            ended=end.ended,
            peak_memory=end.usage[0],
            cpu_seconds=end.usage[1],
            next_memory=execution.memory,
            value=value,
        )
        self._journal.write(AttemptsEnded([attempt]))
        if detail.logged:
            self._journal.write(LogWritten(self._job, execution.subtask, number, end.node))
        return attempt

    def when_safe(self, continuation: Continuation) -> None:
        self._journal.after_commit(continuation)
