"""Keeps the history bounded: prunes old jobs from the journal, the blob store and the nodes."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final

from jobmanager.execution.plan import JobId
from jobmanager.runtime import Runtime
from slotyard.states import ENDED, JobState

_INTERVAL_SECONDS: Final = 2


class Housekeeping:
    def __init__(self, runtime: Runtime, history: int, tell_nodes: Callable[[Sequence[int]], None]) -> None:
        self._runtime = runtime
        self._history = history
        self._tell_nodes = tell_nodes
        self._ended_executors: list[int] = []
        self._due = asyncio.Event()
        runtime.dispatcher.job_listeners.append(self._on_job)

    async def run(self) -> None:
        runtime = self._runtime
        while True:
            executors, self._ended_executors = self._ended_executors, []
            await runtime.durable()
            pruned = await runtime.journal.prune(self._history)
            self._tell_nodes(pruned)
            await asyncio.to_thread(self._drop_blobs, executors + pruned)
            await self._due.wait()
            await asyncio.sleep(_INTERVAL_SECONDS)
            self._due.clear()

    def _on_job(self, job: JobId, state: JobState, at: float) -> None:
        if state in ENDED:
            self._due.set()
            # A command's upload is kept for `retry`. Nothing can use the values of an ended Executor.
            if self._runtime.dispatcher.jobs[job].calls:
                self._ended_executors.append(job)

    def _drop_blobs(self, jobs: Sequence[int]) -> None:
        for job in jobs:
            self._runtime.blobs.drop(job)
        self._runtime.blobs.expire_uploads()
