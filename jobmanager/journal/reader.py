"""Queries on the journal. They see only what has been committed, and never delay a commit."""

from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Final, NamedTuple

from jobmanager.execution.attempt import EndedAttempt
from jobmanager.execution.graph import JobSummary
from jobmanager.execution.plan import JobKind
from jobmanager.instances.instance import InstanceId, Registration
from jobmanager.journal.database import Database
from jobmanager.journal.sqlite import Sqlite
from jobmanager.scheduling.records import Dispatched, SlotHeld, StoredJob, decode


class NodeLog(NamedTuple):
    serial: int
    job: int
    subtask: int
    number: int


class StoredLog(NamedTuple):
    serial: int
    subtask: int
    number: int
    node: str
    superseded: bool
    """A later attempt of its task has ended."""


_PAGE: Final = 200
_ATTEMPTS = "FROM attempts WHERE job = ?"
_LOGS = """SELECT serial, subtask, number, node, EXISTS (
    SELECT 1 FROM attempts AS later WHERE later.job = logs.job
    AND later.subtask = logs.subtask AND later.number > logs.number
) FROM logs WHERE job = ?"""


def _needs_every_attempt(job: JobSummary) -> bool:
    return job.label.kind is JobKind.DATAFLOW or any(vertex.label.gang for vertex in job.vertices)


class JournalReader:
    """Used by one thread at a time."""

    def __init__(self, source: Database | Path) -> None:
        self._db = Sqlite.for_reading(source) if isinstance(source, Path) else source

    def close(self) -> None:
        self._db.close()

    def nodes(self) -> list[tuple[InstanceId, Registration]]:
        rows = self._db.rows("SELECT instance, registration FROM nodes")
        return [(InstanceId(instance), decode(data, Registration)) for instance, data in rows]

    def documents(self, kind: str) -> dict[str, bytes]:
        """By key, in the order in which they were first stored."""
        return dict(self._db.rows("SELECT key, data FROM documents WHERE kind = ? ORDER BY serial", (kind,)))

    def documents_between(self, kind: str, after: str, before: str, most: int) -> list[tuple[str, bytes]]:
        """The first by key, with their keys."""
        query = "SELECT key, data FROM documents WHERE kind = ? AND key > ? AND key < ? ORDER BY key LIMIT ?"
        return [(key, data) for key, data in self._db.rows(query, (kind, after, before, most))]

    def last_key(self, kind: str) -> str | None:
        rows = self._db.rows("SELECT key FROM documents WHERE kind = ? ORDER BY key DESC LIMIT 1", (kind,))
        return str(rows[0][0]) if rows else None

    def unended_jobs(self) -> Iterator[StoredJob]:
        rows = self._db.rows
        slots: dict[int, list[SlotHeld]] = {}
        for held in map(SlotHeld._make, rows("SELECT * FROM slots")):
            slots.setdefault(held.job, []).append(held)
        query = "SELECT id, summary, spec FROM jobs JOIN specs ON job = id WHERE ended IS NULL ORDER BY id"
        unfinished = f"SELECT * {_ATTEMPTS} AND state != 'FINISHED' ORDER BY subtask, number"
        for job, encoded, spec in rows(query):
            summary = decode(encoded, JobSummary)
            yield StoredJob(
                summary,
                spec,
                self.finished_subtasks(job),
                list(map(EndedAttempt._make, rows(unfinished, (job,)))),
                self.attempts(job) if _needs_every_attempt(summary) else [],
                slots.get(job, []),
                list(map(Dispatched._make, rows("SELECT * FROM dispatched WHERE job = ?", (job,)))),
            )

    def attempts(self, job: int) -> list[EndedAttempt]:
        rows = self._db.rows(f"SELECT * {_ATTEMPTS} ORDER BY subtask, number", (job,))
        return list(map(EndedAttempt._make, rows))

    def job_ids(self) -> set[int]:
        return {job for (job,) in self._db.rows("SELECT id FROM jobs")}

    def summary(self, job: int) -> JobSummary | None:
        rows = self._db.rows("SELECT summary FROM jobs WHERE id = ?", (job,))
        return decode(rows[0][0], JobSummary) if rows else None

    def latest_ended(
        self, count: int, wanted: Callable[[JobSummary], bool] = lambda _: True
    ) -> list[JobSummary]:
        return list(islice(filter(wanted, self._ended_from_latest()), count))

    def ended_since(self, job: int, wanted: Callable[[JobSummary], bool]) -> list[JobSummary]:
        """The latest first. If the job has left the history, all that are in it ended since."""
        return list(filter(wanted, takewhile(lambda each: each.id != job, self._ended_from_latest())))

    def spec(self, job: int) -> bytes | None:
        rows = self._db.rows("SELECT spec FROM specs WHERE job = ?", (job,))
        return bytes(rows[0][0]) if rows else None

    def job_with_key(self, user: str, key: str) -> int | None:
        rows = self._db.rows('SELECT job FROM keys WHERE "user" = ? AND key = ?', (user, key))
        return int(rows[0][0]) if rows else None

    def attempts_among(self, job: int, subtasks: range) -> list[EndedAttempt]:
        query = f"SELECT * {_ATTEMPTS} AND subtask >= ? AND subtask < ? ORDER BY subtask, number"
        return list(map(EndedAttempt._make, self._db.rows(query, (job, subtasks.start, subtasks.stop))))

    def latest_attempts(self, job: int, subtasks: range) -> dict[int, EndedAttempt]:
        return {attempt.subtask: attempt for attempt in self.attempts_among(job, subtasks)}

    def finished_subtasks(self, job: int) -> list[int]:
        query = f"SELECT DISTINCT subtask {_ATTEMPTS} AND state = 'FINISHED' ORDER BY subtask"
        return [subtask for (subtask,) in self._db.rows(query, (job,))]

    def last_log_serial(self, job: int) -> int:
        return int(self._db.rows("SELECT coalesce(max(serial), 0) FROM logs WHERE job = ?", (job,))[0][0])

    def logs_on(self, node: str, after: float, count: int) -> list[NodeLog]:
        query = "SELECT serial, job, subtask, number FROM logs WHERE node = ? AND serial > ? ORDER BY serial"
        return list(map(NodeLog._make, self._db.rows(f"{query} LIMIT ?", (node, after, count))))

    def nodes_with_logs(self) -> set[str]:
        return {node for (node,) in self._db.rows("SELECT DISTINCT node FROM logs")}

    def logs_by_time(self, job: int, subtask: int | None, after: int, count: int) -> list[StoredLog]:
        """Complete logs in the order in which they became so."""
        one = "" if subtask is None else f"AND subtask = {subtask:d}"
        rows = self._db.rows(f"{_LOGS} {one} AND serial > ? ORDER BY serial LIMIT ?", (job, after, count))
        return list(map(StoredLog._make, rows))

    def logs_by_task(self, job: int, subtasks: range, count: int) -> list[StoredLog]:
        """The complete logs of the first `count` subtasks in the range that have any, in order."""
        within = "AND subtask >= ? AND subtask < ?"
        first = f"SELECT DISTINCT subtask FROM logs WHERE job = ? {within} ORDER BY subtask LIMIT ?"
        query = f"{_LOGS} AND subtask IN ({first}) ORDER BY subtask, number"
        return list(
            map(StoredLog._make, self._db.rows(query, (job, job, subtasks.start, subtasks.stop, count)))
        )

    def _ended_from_latest(self) -> Iterator[JobSummary]:
        query = "SELECT ended, summary FROM jobs WHERE ended < ? ORDER BY ended DESC LIMIT ?"
        before = 1 << 62
        while page := self._db.rows(query, (before, _PAGE)):
            yield from (decode(data, JobSummary) for _, data in page)
            before = page[-1][0]
