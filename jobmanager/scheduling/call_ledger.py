"""The ledger of an Executor's job: an outcome is safe once the client has it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from jobmanager.execution.attempt import Detail, Execution
from jobmanager.scheduling.events import Now, Outcomes
from jobmanager.scheduling.ledger import End
from jobmanager.scheduling.records import Continuation
from slotyard import limits

UNDELIVERED_BYTES: Final = 16 * limits.MIB
UNDELIVERED_BLOB_BYTES: Final = limits.GIB
_BYTES_PER_ANSWER: Final = 64


@dataclass(slots=True)
class Answers:
    serial: int
    calls: list[int] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    details: dict[int, Detail] = field(default_factory=dict)
    size: int = 0
    blob_bytes: int = 0
    continuations: list[Continuation] = field(default_factory=list)


class CallLedger:
    def __init__(self) -> None:
        self.started: list[int] = []
        """Calls that the client has yet to be told are running."""
        self.next_call = 0
        """The client has sent every call below this to this JobManager."""
        self.answered_early: set[int] = set()
        """Adopted calls that were answered before the client could send them again."""
        self._unsent: deque[Answers] = deque()
        self._unconfirmed: deque[Answers] = deque()
        self._without_answers: list[Continuation] = []
        self._serial = 0
        self._size = self._blob_bytes = 0

    @property
    def full(self) -> bool:
        return self._size > UNDELIVERED_BYTES or self._blob_bytes > UNDELIVERED_BLOB_BYTES

    def finished(self, node: str, outcomes: Outcomes, rows: Sequence[int]) -> None:
        subtasks, values = outcomes.attempts.subtasks, outcomes.values
        if len(rows) != len(subtasks):
            subtasks, values = [subtasks[row] for row in rows], [values[row] for row in rows]
        answers = self._add(subtasks, values)
        for call in subtasks if outcomes.details else ():
            if detail := outcomes.details.get(call):
                self._add_detail(answers, call, detail)

    def ended(self, execution: Execution, end: End, final: bool) -> None:
        if final:
            self._add_detail(self._add([execution.subtask], [end.value]), execution.subtask, end.detail)

    def when_safe(self, continuation: Continuation) -> None:
        latest = self._unsent or self._unconfirmed
        (latest[-1].continuations if latest else self._without_answers).append(continuation)

    def take(self) -> Answers | None:
        """The next answers to send."""
        if not self._unsent:
            return None
        self._unconfirmed.append(self._unsent.popleft())
        return self._unconfirmed[-1]

    def rewind(self) -> None:
        """The client has attached again, and gets everything that it has not confirmed."""
        self._unsent.extendleft(reversed(self._unconfirmed))
        self._unconfirmed.clear()

    def confirm(self, serial: int, now: Now) -> None:
        """The client has the answers up to this serial number."""
        due, self._without_answers = self._without_answers, []
        while self._unconfirmed and self._unconfirmed[0].serial <= serial:
            answers = self._unconfirmed.popleft()
            self._size -= answers.size
            self._blob_bytes -= answers.blob_bytes
            due += answers.continuations
        for continuation in due:
            continuation(now)

    def close(self, now: Now) -> None:
        """The job has ended, so nodes need keep nothing. Answers that are here can still be sent."""
        for answers in (*self._unconfirmed, *self._unsent):
            self._without_answers += answers.continuations
            answers.continuations = []
        self.confirm(0, now)

    def _add(self, calls: Sequence[int], values: Sequence[bytes]) -> Answers:
        if not self._unsent or self._unsent[-1].size > limits.BATCH_BYTES:
            self._serial += 1
            self._unsent.append(Answers(self._serial))
        answers = self._unsent[-1]
        answers.calls += calls
        answers.values += values
        size = sum(map(len, values)) + _BYTES_PER_ANSWER * len(calls)
        answers.size += size
        self._size += size
        if calls and max(calls) >= self.next_call:
            self.answered_early.update(call for call in calls if call >= self.next_call)
        return answers

    def _add_detail(self, answers: Answers, call: int, detail: Detail) -> None:
        answers.details[call] = detail
        size = len(detail.message) + len(detail.stderr)
        answers.size += size
        answers.blob_bytes += detail.blob_bytes
        self._size += size
        self._blob_bytes += detail.blob_bytes
