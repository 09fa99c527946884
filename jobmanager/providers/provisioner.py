"""The shell around the planner: lists, starts and stops workers at each site, and saves their logs."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Final

import msgspec
import structlog

from jobmanager.core.explain import Explanation
from jobmanager.core.objects import Application
from jobmanager.providers import standing
from jobmanager.providers.backend import Backend
from jobmanager.providers.kept_logs import KeptLogs
from jobmanager.providers.planner import Closing, Planner, PoolState
from jobmanager.providers.pools import Provider, Providers, Site
from jobmanager.providers.slurm import Slurm
from jobmanager.providers.survey import reconcile
from jobmanager.providers.workers import State, Worker
from jobmanager.rpc.node_links import NodeLinks
from jobmanager.runtime import PROVIDERS, Runtime
from jobmanager.scheduling.records import Stored
from slotyard.daemon import first_to_end
from slotyard.errors import Refused, SlotyardError
from slotyard.wire.access import Access, is_loopback, split_address

log = structlog.get_logger()

_PLAN_SECONDS: Final = 0.5
_PAUSE_PER_EFFORT: Final = 9
"""However much waits, planning takes no more than a tenth of the event loop's time."""
_SHORTEST_POLL: Final = 1.0
_LONGEST_POLL: Final = 30.0
_STARTS_PER_POLL: Final = 20
_SWEEP_SECONDS: Final = 3600
_FAREWELL_SECONDS: Final = 7
"""Container engines allow a stopping process 10 s."""
_SETTLED: Final = (State.UP, State.RETIRING)


class Remembered(msgspec.Struct):
    """What lets a JobManager with another providers file, or none, find the workers and their logs."""

    sites: list[Site] = []
    directory: str = ""


class Provisioner:
    def __init__(
        self, runtime: Runtime, links: NodeLinks, given: Providers | None, stored: bytes | None, home: Path
    ) -> None:
        """`stored` is what the last JobManager remembered, and `home` this one's state directory."""
        earlier = msgspec.json.decode(stored, type=Remembered) if stored else Remembered()
        self.planner = Planner(given.pools if given else (), runtime.journal.epoch)
        self._runtime = runtime
        self._chosen = given.directory if given else earlier.directory
        self._default = home / "workers"
        self._directory = Path(self._chosen or self._default) / runtime.journal.id
        self._configured = {each.pool.site for each in self.planner.pools.values()}
        self._wakers = {site: asyncio.Event() for site in (*self._configured, *earlier.sites)}
        self._errors: dict[Site, str] = {}
        self._forgotten: list[str] = []
        """Of the sites that the latest `close` gave up on."""
        self._logs_due = asyncio.Event()
        self._planned = asyncio.Event()
        self._logs = links.kept = KeptLogs(runtime, links, self._directory)
        runtime.dispatcher.prospects = self.planner.prospects

    def prepare(self, access: Access) -> None:
        """Puts the access file where Slurm's jobs read it, and warns if workers cannot dial its address."""
        pools = [each.pool for each in self.planner.pools.values()]
        try:
            # Even when it stays empty, it tells `slotyard down` that there may be workers.
            self._default.mkdir(mode=0o700, exist_ok=True)
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if any(pool.provider is Provider.SLURM for pool in pools):
                access.save(self._directory / "access.json")
        except OSError as error:
            raise Refused(
                f"cannot use {self._directory} for workers: {error.strerror}\n"
                "name another directory in the providers file"
            ) from None
        if is_loopback(split_address(access.address)[0]) and not all(pool.address for pool in pools):
            log.warning(
                "workers_cannot_reach_loopback",
                cause=f"the JobManager's address is {access.address}, which no other machine can dial",
                way_out="run `slotyard jobmanager --host 0.0.0.0`, with --advertise if need be",
            )

    async def run(self, stop: asyncio.Event) -> None:
        """Returns once `stop` is set, and the workers that are not busy have been let go."""
        await self._remember()
        async with AsyncExitStack() as resources:
            sites = [self._tend(site, resources) for site in self._wakers]
            await first_to_end(self._plan(), self._save_logs(), self._sweep(), self._leave(stop), *sites)

    async def close(self, seconds: float) -> None:
        """Stops every worker, starts no more, and waits so long for them to go."""
        self.planner.closing = Closing.ALL
        self._forgotten.clear()
        self.planner.logs_until = self._runtime.now().steady + seconds / 2
        await self._wind_down(lambda worker: False, seconds)

    @property
    def errors(self) -> list[str]:
        """Why workers may be out of sight."""
        unlisted = self._wakers.keys() - self.planner.listed
        causes = [self._errors.get(site, f"{site.provider} has not answered") for site in unlisted]
        return self._forgotten + causes

    def standing_of(self, state: PoolState) -> tuple[str, str]:
        return standing.standing(self.planner, state, self._errors, self._runtime.now().steady)

    def amend(self, explanation: Explanation, application: Application) -> Explanation:
        home = self._runtime.dispatcher.rm.home
        if application.partition != home.name:
            return explanation
        standings = {name: self.standing_of(state) for name, state in self.planner.pools.items()}
        return standing.amend(explanation, self.planner, home, application, standings)

    def may_help(self, application: Application) -> bool:
        """Whether a worker that is on its way, or could be, would let the application go on."""
        pools = standing.helpers_of(self.planner, self._runtime.dispatcher.rm.home, application)
        return not self.planner.closing and any(
            sum(worker.state in _SETTLED for worker in state.workers) < state.pool.max for state in pools
        )

    async def _leave(self, stop: asyncio.Event) -> None:
        await stop.wait()
        planner, nodes = self.planner, self._runtime.dispatcher.nodes
        planner.closing = max(planner.closing, Closing.SPARE)

        def is_done(worker: Worker) -> bool:
            told = worker.state is State.STOPPING and worker.told_to_stop and worker.name not in nodes
            return told or worker.state in _SETTLED

        await self._wind_down(is_done, _FAREWELL_SECONDS)
        if left := [each for each in planner.workers.values() if not each.told_to_stop]:
            log.info("workers_left_running", workers=len(left))

    async def _wind_down(self, is_done: Callable[[Worker], bool], seconds: float) -> None:
        """Lists each site afresh. One that cannot be listed is waited for only if it has known workers."""
        planner = self.planner
        planner.listed.clear()
        self._errors.clear()
        for waker in self._wakers.values():
            waker.set()

        def is_over() -> bool:
            tried = planner.listed | self._errors.keys()
            return tried >= self._wakers.keys() and all(map(is_done, planner.workers.values()))

        await self._until(is_over, seconds)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    self._planned.clear()
                    await self._planned.wait()
                    if condition():
                        return

    async def _plan(self) -> None:
        planner, before = self.planner, dict[str, State]()
        while True:
            with self._runtime.event() as now:
                reconcile(planner, self._runtime.dispatcher, now)
            for worker in planner.workers.values():
                changed = worker.state is not before.get(worker.name)
                if changed and worker.state in (State.WANTED, State.STOPPING):
                    self._wakers[worker.site].set()
                if worker.logs_due:
                    self._logs_due.set()
            before = {name: worker.state for name, worker in planner.workers.items()}
            self._planned.set()
            pause = max(_PLAN_SECONDS, _PAUSE_PER_EFFORT * (self._runtime.now().steady - now.steady))
            await asyncio.sleep(_PLAN_SECONDS / 5 if planner.closing else pause)

    async def _tend(self, site: Site, resources: AsyncExitStack) -> None:
        """One call at a time, so that a listing always shows what earlier calls did."""
        backend, waker, pause = None, self._wakers[site], _SHORTEST_POLL
        while site in self._configured or site not in self.planner.listed or self.planner.at(site):
            waker.clear()
            await self._runtime.leading()
            try:
                backend = backend or self._backend(site, resources)
                acted = await self._visit(site, backend)
            except SlotyardError as error:
                if self._errors.get(site) != str(error):
                    log.warning("provider_failed", provider=site.provider.value, cause=str(error))
                self._errors[site], acted = str(error), False
                self.planner.listed.discard(site)
                if self.planner.closing is Closing.ALL and self._is_beyond_reach(site):
                    self._forgotten.append(
                        f"{site.kubeconfig} is gone, and no pool names it, so that cluster is now forgotten\n"
                        "delete any of its pods that are left, which have the label slotyard/owner"
                    )
                    break
            else:
                self._errors.pop(site, None)
            # Polls thin out while nothing happens, since a Slurm controller serves a whole site.
            pause = _SHORTEST_POLL if acted else min(pause * 1.3, _LONGEST_POLL)
            if self.planner.closing:
                pause = _SHORTEST_POLL / 2
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await waker.wait()
        del self._wakers[site]
        await self._remember()
        await asyncio.Future()

    def _is_beyond_reach(self, site: Site) -> bool:
        unused = site not in self._configured and not self.planner.at(site)
        return unused and bool(site.kubeconfig) and not os.path.exists(site.kubeconfig)

    async def _visit(self, site: Site, backend: Backend) -> bool:
        """Says whether it has asked for anything."""
        planner, now = self.planner, self._runtime.now
        sightings = await backend.list()
        planner.observe(site, sightings, now().steady)
        await self._report_failures(site, backend)
        stops = await self._stop_due(site, backend)
        starts = 0
        while starts < _STARTS_PER_POLL and (wanted := planner.take_start(site)):
            await self._runtime.leading()
            await self._start(wanted, backend)
            starts += 1
        await self._report_failures(site, backend)
        return bool(stops or starts)

    async def _stop_due(self, site: Site, backend: Backend) -> int:
        """Returns how many it has tried. After a failure, which may be slow, the rest wait for a listing."""
        tried = 0
        for worker in self.planner.take_stops(site, self._runtime.now().steady):
            tried += 1
            await self._runtime.leading()  # Each call takes time, and the worker may now be a successor's.
            try:
                await backend.stop(worker)
            except SlotyardError as error:
                if worker.refusal != str(error):
                    log.warning("worker_not_stopped", worker=worker.name, id=worker.handle, cause=str(error))
                worker.refusal = str(error)
                break
            worker.told_to_stop, worker.refusal = True, ""
            log.info("worker_stopped", worker=worker.name, id=worker.handle)
        return tried

    async def _start(self, worker: Worker, backend: Backend) -> None:
        try:
            handle = await backend.start(worker.name, self.planner.pools[worker.pool].pool)
        except SlotyardError as error:
            self.planner.not_started(worker, str(error), self._runtime.now().steady)
        else:
            self.planner.started(worker, handle, self._runtime.now().steady)
            log.info("worker_requested", worker=worker.name, id=handle)

    async def _report_failures(self, site: Site, backend: Backend) -> None:
        for failure in self.planner.take_failures(site):
            try:
                failure.output = await backend.output(failure.worker) if failure.worker.handle else ""
            except SlotyardError as error:
                failure.output = f"(it cannot be read: {error})"
            log.warning("worker_failed", pool=failure.worker.pool, cause=failure.cause, output=failure.output)

    async def _save_logs(self) -> None:
        while True:
            await self._logs_due.wait()
            self._logs_due.clear()
            for worker in list(self.planner.workers.values()):
                if worker.logs_due:
                    worker.logs_due = False
                    await self._logs.copy(worker.name)
                    self.planner.logs_saved(worker, self._runtime.now().steady)

    async def _sweep(self) -> None:
        while True:
            await self._until(lambda: self.planner.listed >= self._wakers.keys(), _SWEEP_SECONDS)
            await self._logs.sweep([*self.planner.workers, *self._runtime.dispatcher.nodes])
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _remember(self) -> None:
        document = msgspec.json.encode(Remembered(list(self._wakers), self._chosen))
        self._runtime.dispatcher.journal.write(Stored(PROVIDERS, "", document))
        await self._runtime.durable()

    def _backend(self, site: Site, resources: AsyncExitStack) -> Backend:
        if site.provider is Provider.SLURM:
            return Slurm(self._runtime.journal.id, self._directory)
        from jobmanager.providers.kubernetes import Kubernetes

        return Kubernetes(self._runtime.journal.id, site, resources)
