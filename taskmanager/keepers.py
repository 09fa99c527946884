"""Gets keepers from their warm parent, and is the backstop for the processes of one that dies."""

import asyncio
import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

import psutil
import structlog

from slotyard import processes
from taskmanager.keeper.cgroups import remove_abandoned

log = structlog.get_logger()

_POLL_SECONDS: Final = 0.02
_MARKER: Final = "SLOTYARD_ALLOCATION_FILE"


class Keepers:
    def __init__(self, state_dir: Path, cgroup_homes: Sequence[str]) -> None:
        self._cgroup_homes = cgroup_homes
        self.pids: set[int] = set()
        self._state_dir = state_dir
        self._lock = os.open(state_dir / "keepers.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def start(self, slots_directory: Path) -> None:
        """Returns once no process of an earlier TaskManager in this directory is left."""
        processes.become_subreaper()
        waited = 0
        while not self._try_lock():
            if (waited := waited + 1) == 100:
                log.warning("waiting_for_earlier_tasks_to_end", state_dir=str(self._state_dir))
            await asyncio.sleep(_POLL_SECONDS)
        if slots_directory.exists() and any(slots_directory.iterdir()):
            # Keepers remove their directories, so these were killed together with their TaskManager.
            await _kill_until_gone(lambda: _tasks_under(slots_directory))
        remove_abandoned(self._cgroup_homes)
        self._start_parent()

    def request(self, descriptors: Sequence[int]) -> None:
        """Has a keeper forked. If that fails, the caller sees the other ends of its sockets close."""
        for _ in range(2):
            try:
                _, requests = self._parent or self._start_parent()
                socket.send_fds(requests, [bytes([len(descriptors)])], descriptors)
                return
            except OSError as error:
                log.warning("keeper_parent_lost", cause=error.strerror)
                self.close()

    async def keeper_ended(self, pid: int | None, cleanly: bool) -> None:
        """Returns once nothing that the keeper started is left."""
        if cleanly and not (pid and _is_unreaped_child(pid)):
            self.pids.discard(pid or 0)
            return
        # Its children become this process's only once it has finished dying.
        while pid and _is_running(pid):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self.pids.discard(pid or 0)
        await _kill_until_gone(self._strays)

    def close(self) -> None:
        if self._parent:
            process, requests = self._parent
            self._parent = None
            requests.close()
            process.kill()
            process.wait()

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _start_parent(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), str(self._lock), *self._cgroup_homes]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "taskmanager.keeper", *arguments],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd="/",
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), self._lock),
                start_new_session=True,
            )
        self._parent = (process, ours)
        return self._parent

    def _strays(self) -> list[psutil.Process]:
        strays = []
        for child in psutil.Process().children():
            if child.pid not in self.pids and not (self._parent and child.pid == self._parent[0].pid):
                with suppress(psutil.Error, ChildProcessError):
                    if not os.waitpid(child.pid, os.WNOHANG)[0]:
                        strays += [child, *child.children(recursive=True)]
        return strays


async def _kill_until_gone(find: Callable[[], list[psutil.Process]]) -> None:
    while found := find():
        for process in found:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        await asyncio.sleep(_POLL_SECONDS)


def _tasks_under(slots_directory: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (
                process.environ().get(_MARKER, "").startswith(f"{slots_directory}/")
                and process.pid != os.getpid()
            ):
                found += [process, *process.children(recursive=True)]
    return found


def _is_unreaped_child(pid: int) -> bool:
    """A keeper becomes the TaskManager's child, to be reaped here, when the keepers' parent dies."""
    try:
        return not os.waitpid(pid, os.WNOHANG)[0]
    except ChildProcessError:
        return False


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
