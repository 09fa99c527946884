"""The open control streams, and the requests to nodes that are not the scheduler's."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Final, NamedTuple

from jobmanager.runtime import Runtime
from jobmanager.scheduling.gateway import Gateway
from slotyard.wire.v1 import taskmanagers_pb2 as pb

if TYPE_CHECKING:
    from jobmanager.providers.kept_logs import KeptLogs

_FETCH_SECONDS: Final = 10


@dataclass(slots=True, eq=False)
class Link:
    """One control stream."""

    gateway: Gateway
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    errands: list[pb.Instruction] = field(default_factory=list)
    owes_reply: bool = True
    """The node has sent a heartbeat, and learns from any message that the JobManager is there."""
    fetches: dict[int, asyncio.Future[Sequence[pb.LogPart]]] = field(default_factory=dict)


class _History(NamedTuple):
    """The jobs that the journal had after so many prunings. It says nothing of those after `last_job`."""

    prunings: int
    last_job: int
    jobs: set[int]


class NodeLinks:
    def __init__(self, runtime: Runtime) -> None:
        self.kept: KeptLogs | None = None
        """The logs of workers that have gone."""
        self._runtime = runtime
        self._links: dict[str, Link] = {}
        self._prunings = 0
        self._history: _History | None = None
        self._reading_history = asyncio.Lock()
        self._requests = count(runtime.journal.epoch << 32)
        self._fetches: dict[int, Link] = {}

    def open(self, gateway: Gateway) -> Link:
        if earlier := self._links.get(gateway.instance.name):
            self.close(earlier)
        link = self._links[gateway.instance.name] = Link(gateway)
        self._runtime.node_wakers[gateway] = link.wake
        link.wake.set()
        return link

    def is_open(self, link: Link) -> bool:
        return self._links.get(link.gateway.instance.name) is link

    def is_connected(self, node: str) -> bool:
        return node in self._links

    def is_departed(self, node: str) -> bool:
        return self.kept is not None and self.kept.is_departed(node)

    def close(self, link: Link) -> None:
        if self.is_open(link):
            del self._links[link.gateway.instance.name], self._runtime.node_wakers[link.gateway]
            link.wake.set()
            for fetch in link.fetches.values():
                if not fetch.done():
                    fetch.set_result(())

    def forget_jobs(self, jobs: Sequence[int]) -> None:
        """They go with each node's next message, so that a pruning costs no message to every node."""
        if errands := [pb.Instruction(forget_job=job) for job in jobs]:
            self._prunings += 1
            for link in self._links.values():
                link.errands += errands

    async def forgotten_among(self, jobs: Sequence[int]) -> list[int]:
        """Those that have left the history. Nodes that connect together share one reading of it."""
        if not jobs:
            return []
        async with self._reading_history:
            if self._history is None or self._history.prunings != self._prunings:
                prunings, last_job = self._prunings, self._runtime.dispatcher.last_job
                await self._runtime.durable()
                kept = await self._runtime.journal.read(lambda journal: journal.job_ids())
                self._history = _History(prunings, last_job, kept)
            return [job for job in jobs if job <= self._history.last_job and job not in self._history.jobs]

    async def fetch_logs(self, node: str, fetch: pb.FetchLogs) -> Sequence[pb.LogPart]:
        """A page of logs, or nothing if the node is out of reach. One that may come back is waited for."""
        deadline = time.monotonic() + _FETCH_SECONDS
        while node in self._runtime.dispatcher.gateways and (left := deadline - time.monotonic()) > 0:
            link = self._links.get(node)
            if link is None:
                await asyncio.sleep(0.05)
            elif parts := await self._fetch(link, fetch, left):
                return parts
        return ()

    def asked_for(self, page: pb.LogPage) -> str | None:
        """The node that this page is awaited from."""
        return link.gateway.instance.name if (link := self._fetches.get(page.request)) else None

    def deliver(self, page: pb.LogPage) -> None:
        if (link := self._fetches.get(page.request)) and not (fetch := link.fetches[page.request]).done():
            fetch.set_result(page.parts)

    async def _fetch(self, link: Link, fetch: pb.FetchLogs, timeout: float) -> Sequence[pb.LogPart]:
        fetch.request = request = next(self._requests)
        answer: asyncio.Future[Sequence[pb.LogPart]] = asyncio.get_running_loop().create_future()
        self._fetches[request], link.fetches[request] = link, answer
        link.errands.append(pb.Instruction(fetch_logs=fetch))
        link.wake.set()
        try:
            async with asyncio.timeout(timeout):
                return await answer
        except TimeoutError:
            return ()
        finally:
            del self._fetches[request], link.fetches[request]
