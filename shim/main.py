"""Starts a shim, and keeps it registered for as long as it takes.

A shim keeps nothing itself. Each registration starts from what the back end and the core have, so a broken
connection, a restart of the JobManager and a restart of the shim all take the same path.
"""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import grpc
import structlog

from shim.backend import Backend
from shim.context import Context
from shim.link import Link
from shim.messages import Moved, ToBackend
from shim.standalone.backend import Standalone
from slotyard.daemon import first_to_end
from slotyard.errors import ClusterUnavailable, InvalidRequest, PermissionDenied, Refused, SlotyardError
from slotyard.files import lock_state_directory
from slotyard.wire import channels
from slotyard.wire.access import Access, find_access

log = structlog.get_logger()

_FIRST_PAUSE: Final = 0.02
_LONGEST_PAUSE: Final = 1.0
_LASTING_SECONDS: Final = 5.0
"""A registration that ends sooner counts as a failed attempt, so that a recurring fault is no busy loop."""


@dataclass(frozen=True, slots=True)
class Settings:
    state_dir: Path
    cluster_id: str | None
    access_file: Path | None
    address: str | None


class _Superseded(Refused):
    """Another shim has registered for the cluster."""


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    lock_state_directory(settings.state_dir, "shim", "stop it first: a cluster has one standalone shim")
    log.info("shim_started")
    await first_to_end(stop.wait(), _Shim(settings).run())
    log.info("shim_stopped")


class _Shim:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_registered = False
        self._registered_at: float | None = None
        self._pause = _FIRST_PAUSE
        self._last_cause = ""

    async def run(self) -> None:
        """Before the first registration, a wrong access file or cluster id is an error."""
        while True:
            self._registered_at = None
            try:
                # Read each time, since the JobManager may not have written it yet, or may have moved.
                await self._attempt(find_access(self._settings.access_file, self._settings.address))
            except SlotyardError as error:
                mistaken = isinstance(error, PermissionDenied | InvalidRequest) and not self._has_registered
                if mistaken or isinstance(error, _Superseded):
                    raise
                cause = str(error).partition("\n")[0]
            else:
                cause = "the JobManager has closed a stream"
            if self._registered_at and time.monotonic() - self._registered_at >= _LASTING_SECONDS:
                self._pause, self._last_cause = _FIRST_PAUSE, ""
            if cause != self._last_cause:
                log.warning("shim_disconnected", cause=cause)
            self._last_cause = cause
            await asyncio.sleep(self._pause)
            self._pause = min(self._pause * 1.2, _LONGEST_PAUSE)

    async def _attempt(self, access: Access) -> None:
        metadata, due = channels.metadata(access), asyncio.Event()
        context = Context(due.set)
        async with channels.open_aio_channel(access) as channel:
            link = Link(channel, metadata, context)
            backend: Backend = Standalone(channel, metadata, self._settings.cluster_id, link.flush)
            try:
                cluster_id = await backend.connect()
                replay = await link.register(cluster_id)
                await backend.recover(context)
                link.hear(replay, replay=True)
                log.info("shim_registered", cluster_id=cluster_id, allocations=len(replay.new))
                self._has_registered, self._registered_at = True, time.monotonic()
                await first_to_end(link.run(), backend.run(), _carry_out(context, due, link, backend))
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.ABORTED:
                    raise _Superseded(
                        f"another shim has registered at {access.address}, and takes over\n"
                        "run one shim for each cluster id"
                    ) from None
                raise channels.to_error(error, access.address) from None
            except (TimeoutError, ConnectionError, asyncio.InvalidStateError):
                raise ClusterUnavailable(
                    f"the JobManager at {access.address} has stopped answering"
                ) from None


async def _carry_out(context: Context, due: asyncio.Event, link: Link, backend: Backend) -> None:
    while True:
        due.clear()
        for instruction in context.take():
            if isinstance(instruction, Moved):
                _log(instruction)
            elif isinstance(instruction, ToBackend):
                backend.obey(instruction)
            else:
                link.send(instruction)
        await due.wait()


def _log(moved: Moved) -> None:
    fields = {
        "application": moved.application,
        "task": moved.task,
        "state": moved.state,
        "detail": moved.detail,
    }
    event = "task_state" if moved.task else "application_state"
    log.info(event, **{name: value for name, value in fields.items() if value})
