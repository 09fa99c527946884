"""Tells a task's own end from that of its whole node, whose processes are all sent SIGTERM one by one.

Slurm may reach a task well before its TaskManager, and the task may then die, fail, or save its state and
exit with 0. So an outcome that could be the signal's doing waits a moment, to see whether the node is next.
"""

import asyncio
import math
import signal
from contextlib import suppress
from time import monotonic
from typing import Final

from slotyard.runner.channel import Outcome
from slotyard.states import Reason

_DOUBT_SECONDS: Final = 1.0
_WARNED_SECONDS: Final = 2.0
_PART_OF_RUN: Final = 0.01
_TERMINATED: Final = 128 + signal.SIGTERM
_OUR_DOING: Final = frozenset(
    {Reason.CANCELED, Reason.TIME_LIMIT, Reason.PREEMPTED, Reason.NODE_LOST, Reason.OUT_OF_MEMORY}
)


class Sweep:
    def __init__(self, in_slurm: bool) -> None:
        self.in_slurm = in_slurm
        """Outside it, only an outcome with a detail is ever in doubt."""
        self._signalled = asyncio.Event()
        self._warned_at = -math.inf

    def listen(self) -> None:
        """scancel sends SIGCONT to every process before it sends SIGTERM to any."""
        if self.in_slurm:
            # Not the loop's handler, which could run after the callback that reads a task's outcome.
            signal.signal(signal.SIGCONT, lambda *_: self.warn())
            signal.siginterrupt(signal.SIGCONT, False)

    def warn(self) -> None:
        self._warned_at = monotonic()

    def confirm(self) -> None:
        """The TaskManager has been signalled too."""
        self._signalled.set()

    def doubt(self, outcome: Outcome) -> float:
        """The seconds for which an outcome is to wait."""
        detail = outcome.detail
        if detail and detail.reason in _OUR_DOING:
            return 0
        if detail and (detail.exit_code == _TERMINATED or (self.in_slurm and detail.reason == Reason.SIGNAL)):
            return _DOUBT_SECONDS
        if not self.in_slurm:
            return 0
        # The handler may run a moment after the signal, and so after the task's end.
        if abs(outcome.ended - self._warned_at) < _WARNED_SECONDS:
            return _DOUBT_SECONDS
        # Preemption and time limits give no warning. A wait in proportion to the task costs little.
        ran = outcome.ended - outcome.started
        return min(ran * _PART_OF_RUN, _DOUBT_SECONDS) if ran >= 1 else 0

    async def comes_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._signalled.wait()
        return self._signalled.is_set()
