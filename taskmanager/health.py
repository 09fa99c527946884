"""Finds out whether the node can take work: whether it can write to its directories, and start a process."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Final

import structlog

from slotyard import disks
from slotyard.daemon import first_to_end
from slotyard.runner.channel import Detail
from slotyard.states import Reason

log = structlog.get_logger()

_DISK_SECONDS: Final = 1.0
_FRESH_SECONDS: Final = 0.05
"""Calls can fail by the thousand, so a look at the disks serves for this long."""
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_CALM_SECONDS: Final = 5.0
"""The rest after a trial that passed, so that a mistyped array costs few of them."""


class Health:
    def __init__(
        self, node: str, areas: Sequence[Path], as_users: bool, on_change: Callable[[str], None]
    ) -> None:
        self._as_users = as_users
        self._node = node
        self._areas = areas
        self._on_change = on_change
        self._disk_fault = self._launch_fault = self._told = ""
        self._written_at = 0.0
        self._suspected = asyncio.Event()
        self._accused = asyncio.Event()

    @property
    def fault(self) -> str:
        return self._disk_fault or self._launch_fault

    async def watch(self, is_busy: Callable[[], bool], trial: Callable[[], Awaitable[str]]) -> None:
        """Never returns. `trial` launches a task of the node's own, and says why that failed."""
        await first_to_end(self._watch_disks(is_busy), self._watch_launches(trial))

    def examine(self, detail: Detail) -> None:
        """Takes an attempt's end before it is reported, and blames the node if its disk explains it."""
        unlaunched = detail.unstarted and detail.reason in (Reason.LAUNCH_FAILED, Reason.NODE_FAULT)
        if unlaunched:
            self._suspected.set()
        if detail.reason == Reason.NODE_FAULT:
            self._check_disks(write=True)
            if unlaunched:
                self._accused.set()
        elif (unlaunched or detail.reason in (Reason.EXIT_CODE, Reason.EXCEPTION)) and (
            disks.disk_error_in(detail.message + detail.stderr) and self._check_disks(write=True)
        ):
            detail.reason = Reason.NODE_FAULT
            detail.message = f"{detail.message}\nnode {self._node} {self._disk_fault.removeprefix('it ')}"

    async def _watch_disks(self, is_busy: Callable[[], bool]) -> None:
        while True:
            # An idle node writes nothing, so that its disks can sleep.
            self._check_disks(write=is_busy() or bool(self._disk_fault))
            await asyncio.sleep(_DISK_SECONDS)

    async def _watch_launches(self, trial: Callable[[], Awaitable[str]]) -> None:
        while await self._suspected.wait():
            pause = _FIRST_PAUSE
            while not self._disk_fault and (cause := await trial()):
                self._launch_fault = f"it cannot launch a task of its own: {cause}"
                self._tell()
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
            self._launch_fault = ""
            self._tell()
            self._suspected.clear()
            self._accused.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_CALM_SECONDS):
                    await self._accused.wait()

    def _check_disks(self, write: bool) -> bool:
        if write and monotonic() - self._written_at < _FRESH_SECONDS:
            if self._disk_fault:
                return True
            write = False
        self._written_at = monotonic() if write else self._written_at
        # It takes more room to come back than to stay, or the node would flap at the edge.
        margin, self._disk_fault = 2 if self._disk_fault else 1, ""
        for area in self._areas:
            if cause := disks.shortage(area, margin, self._as_users) or (
                write and disks.why_unwritable(area)
            ):
                self._disk_fault = f"it cannot write in {area}: {cause}"
                break
        self._tell()
        return bool(self._disk_fault)

    def _tell(self) -> None:
        if self.fault != self._told:
            self._told = self.fault
            if self.fault:
                log.warning("node_unfit", cause=self.fault)
            else:
                log.info("node_fit_again")
            self._on_change(self.fault)
