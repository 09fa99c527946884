"""The journal as the event loop uses it: one thread commits and another reads."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from jobmanager.journal.reader import JournalReader
from jobmanager.journal.writer import JournalWriter
from jobmanager.scheduling.records import Record

_T = TypeVar("_T")


class Journal:
    def __init__(self, path: Path) -> None:
        self._writer = JournalWriter(path)
        self._reader = JournalReader(path)
        self._writing = ThreadPoolExecutor(1, "journal-writer")
        self._reading = ThreadPoolExecutor(1, "journal-reader")
        self.id, self.epoch = self._writer.journal_id, self._writer.epoch
        self.last_job, self.last_allocation = self._writer.last_job, self._writer.last_allocation

    async def commit(self, records: Sequence[Record]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writing, self._writer.commit, records)

    async def read(self, query: Callable[[JournalReader], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._reading, query, self._reader)

    async def prune(self, history: int) -> list[int]:
        """Forgets all but the latest `history` ended jobs, and returns the ids that went."""
        loop = asyncio.get_running_loop()
        pruned = await loop.run_in_executor(self._writing, self._writer.prune, history)
        while await loop.run_in_executor(self._writing, self._writer.sweep):
            pass
        return pruned

    def close(self) -> None:
        self._writing.shutdown()
        self._reading.shutdown()
        self._reader.close()
        self._writer.close()
