"""Runs one pod's containers in its allocation, in the order and with the restarts of a kubelet."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Final, NamedTuple, NoReturn

import structlog

from shim.messages import Allocation
from shim.standalone.jobs import CannotStart, Jobs, Outcome
from shim.standalone.restarts import BackOff, runs_again
from slotyard.daemon import first_to_end
from slotyard.errors import Refused
from slotyard.manifests.model import Container, RestartPolicy, Template

log = structlog.get_logger()

_RELEASE_SECONDS: Final = 10


class Run(NamedTuple):
    number: int
    job: int


class PodRun:
    def __init__(
        self,
        template: Template,
        allocation: Allocation,
        earlier: Mapping[str, Run],
        jobs: Jobs,
        tell: Callable[[str], None],
    ) -> None:
        """`earlier` has the latest runs from before a restart. `tell` hears that the pod runs, and how."""
        self.has_started = bool(earlier)
        """A command has run, or may have."""
        self._template = template
        self._allocation = allocation
        self._runs = dict(earlier)
        self._jobs = jobs
        self._tell = tell
        self._outcome = Outcome(True, "")

    async def run(self) -> Outcome:
        """Returns once the pod has ended for good. Sidecars are stopped when its allocation is released."""
        steps = self._template.init_containers
        ready = {each.name: asyncio.Event() for each in steps if each.sidecar and each.argv}
        sidecars = [self._sidecar(each, ready[each.name]) for each in steps if each.name in ready]
        try:
            await first_to_end(self._main(ready), *sidecars)
        except CannotStart as error:
            log.warning("container_refused", pod=self._allocation.key, cause=str(error))
            return Outcome(False, str(error))
        return self._outcome

    async def _main(self, ready: Mapping[str, asyncio.Event]) -> None:
        template, policy = self._template, self._template.restart_policy
        # Containers start in order, so an init container has succeeded if a later one has ever started.
        order = [each.name for each in (*template.init_containers, *template.containers)]
        reached = max((order.index(name) for name in self._runs), default=0)
        for number, step in enumerate(template.init_containers):
            if step.name in ready:
                await self._latest(step)
                ready[step.name].set()
            elif step.argv and number >= reached:
                retried = policy if policy is RestartPolicy.NEVER else RestartPolicy.ON_FAILURE
                await self._keep(step, retried)
                if not self._outcome.succeeded:
                    return
        commands = [each for each in template.containers if each.argv]
        for container in commands:
            await self._latest(container)
        self._tell("" if commands else "it has no command, and only holds its resources")
        await _all_of([asyncio.create_task(self._keep(each, policy)) for each in commands])
        if len(commands) < len(template.containers):
            await asyncio.Event().wait()  # A container with no command never ends.

    async def _sidecar(self, container: Container, ready: asyncio.Event) -> None:
        await ready.wait()
        await self._keep(container, RestartPolicy.ALWAYS)

    async def _keep(self, container: Container, policy: RestartPolicy) -> None:
        back_off, run = BackOff(), await self._latest(container)
        while True:
            since = time.monotonic()
            outcome = await self._jobs.outcome(self._allocation.key, run.job) or await self._gone()
            message = f"container {container.name} ended: {outcome.message}"
            log.info("container_ended", pod=self._allocation.key, job=run.job, outcome=outcome.message)
            if not runs_again(policy, outcome.succeeded):
                if self._outcome.succeeded and not outcome.succeeded:
                    self._outcome = Outcome(False, message)
                return
            if delay := back_off.delay_after(time.monotonic() - since):
                self._tell(f"{message}; it restarts after {delay:g} s")
                await asyncio.sleep(delay)
            run = await self._start(container, run.number + 1)
            self._tell(f"{message}; it has been restarted")

    async def _latest(self, container: Container) -> Run:
        return self._runs.get(container.name) or await self._start(container, 0)

    async def _start(self, container: Container, number: int) -> Run:
        allocation, self.has_started = self._allocation, True
        job = await self._jobs.start(allocation.uuid, allocation.key, container.name, number)
        if job is None:
            self.has_started = bool(self._runs)
            await self._gone()
        log.info("container_started", pod=allocation.key, container=container.name, run=number, job=job)
        self._runs[container.name] = Run(number, job)
        return self._runs[container.name]

    async def _gone(self) -> NoReturn:
        # The release or the deletion is on its way, and cancels this. If it went to an earlier
        # registration instead, the error starts a new one, which finds out afresh.
        await asyncio.sleep(_RELEASE_SECONDS)
        raise Refused(
            f"allocation {self._allocation.uuid} of pod {self._allocation.key} has gone unannounced"
        )


async def _all_of(tasks: list[asyncio.Task[None]]) -> None:
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
