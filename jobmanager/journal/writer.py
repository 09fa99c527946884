"""Opens the SQLite journal, commits records to it, and keeps its history bounded."""

import os
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final, assert_never

from jobmanager.journal import schema
from jobmanager.scheduling import records
from slotyard import limits
from slotyard.errors import Refused
from slotyard.states import ENDED

HISTORY_TASKS: Final = 2 * limits.TASKS_PER_JOB
KEYS_KEPT: Final = 1_000_000
"""A key is remembered until this many later jobs have been submitted."""
_SLICE: Final = 10_000
_INHERIT: Final = """INSERT INTO attempts SELECT
    ?, subtask, number, state, final, node, reason,
    coalesce(nullif(message, ''), 'it finished in job ' || job),
    exit_code, stderr, started, ended, peak_memory, cpu_seconds, next_memory, value
FROM attempts WHERE job = ? AND subtask >= ? AND subtask < ? AND state = 'FINISHED'"""


class JournalWriter:
    """Used by one thread at a time. Opening it begins a new epoch."""

    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(path)
            with self._transaction():
                self._db.execute("UPDATE cluster SET epoch = epoch + 1")
        except sqlite3.DatabaseError as error:
            raise Refused(f"cannot open the journal {path}: {error}") from None
        row = self._db.execute("SELECT journal_id, epoch, last_job, last_allocation FROM cluster").fetchone()
        self.journal_id: str = row[0]
        self.epoch: int = row[1]
        self.last_job: int = row[2]
        self.last_allocation: int = row[3]

    def close(self) -> None:
        self._db.close()

    def commit(self, batch: Sequence[records.Record]) -> None:
        with self._transaction():
            for record in batch:
                self._write(record)

    def prune(self, history: int) -> list[int]:
        """Takes the oldest ended jobs out of the history, and returns their ids."""
        query = "SELECT count(*), total(weight) FROM jobs WHERE ended IS NOT NULL"
        jobs, weight = self._db.execute(query).fetchone()
        if jobs <= history and weight <= HISTORY_TASKS:
            return []
        pruned = []
        for job, its_weight in self._db.execute(
            "SELECT id, weight FROM jobs WHERE ended IS NOT NULL ORDER BY ended"
        ):
            if jobs <= history and weight <= HISTORY_TASKS:
                break
            pruned.append(job)
            jobs, weight = jobs - 1, weight - its_weight
        with self._transaction():
            for statement in (
                "DELETE FROM jobs WHERE id = ?",
                "DELETE FROM specs WHERE job = ?",
                "INSERT INTO forgotten VALUES (?)",
            ):
                self._db.executemany(statement, [(job,) for job in pruned])
            self._db.execute("DELETE FROM keys WHERE job <= (SELECT last_job FROM cluster) - ?", (KEYS_KEPT,))
        return pruned

    def sweep(self) -> bool:
        """Deletes a slice of pruned jobs' rows, so that no commit waits long. False when none are left."""
        jobs = [job for (job,) in self._db.execute("SELECT job FROM forgotten LIMIT 100")]
        if not jobs:
            return False
        with self._transaction():
            budget = _SLICE
            for job in jobs:
                for table in ("attempts", "logs"):
                    key = "job, subtask, number"
                    rows = f"SELECT {key} FROM {table} WHERE job = ? LIMIT ?"
                    budget -= self._db.execute(
                        f"DELETE FROM {table} WHERE ({key}) IN ({rows})", (job, budget)
                    ).rowcount
                if not budget:
                    break
                self._db.execute("DELETE FROM forgotten WHERE job = ?", (job,))
        return True

    def _prepare(self, path: Path) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        (application,) = self._db.execute("PRAGMA application_id").fetchone()
        (tables,) = self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if tables and application != schema.APPLICATION_ID:
            raise Refused(f"{path} is a database, but not a Slotyard journal")
        if version > schema.FORMAT_VERSION:
            raise Refused(
                f"the journal {path} has format version {version}, and this Slotyard reads up to "
                f"{schema.FORMAT_VERSION}\nupgrade Slotyard"
            )
        if tables and version < schema.OLDEST_VERSION:
            raise Refused(
                f"the journal {path} has format version {version}, from before Slotyard's first release\n"
                "move it aside, or choose another --state-dir"
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute(f"PRAGMA journal_size_limit = {16 * limits.MIB}")
        if not tables:
            self._db.executescript(
                f"BEGIN; {schema.TABLES} INSERT INTO cluster VALUES ('{secrets.token_hex(4)}', 0, 0, 0);"
                f"PRAGMA application_id = {schema.APPLICATION_ID};"
                f"PRAGMA user_version = {schema.FORMAT_VERSION}; COMMIT;"
            )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def _write(self, record: records.Record) -> None:
        run = self._db.execute
        match record:
            case records.AttemptsEnded():
                self._db.executemany(
                    "REPLACE INTO attempts VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)", record.attempts
                )
            case records.Superseded():
                run("UPDATE attempts SET final = 0, value = x'' WHERE job = ? AND subtask = ?", record)
            case records.Inherited():
                run(_INHERIT, record)
            case records.LogWritten():
                run("REPLACE INTO logs VALUES (NULL,?,?,?,?)", record)
            case records.Dispatched():
                run("REPLACE INTO dispatched VALUES (?,?,?,?)", record)
            case records.Undispatched():
                run("DELETE FROM dispatched WHERE job = ? AND subtask = ?", record)
            case records.SlotHeld():
                run("REPLACE INTO slots VALUES (?,?,?,?,?,?)", record)
                self._write(records.AllocationIssued(record.allocation))
            case records.AllocationIssued():
                run("UPDATE cluster SET last_allocation = max(last_allocation, ?)", (record.allocation,))
            case records.SlotDropped():
                run("DELETE FROM slots WHERE allocation = ?", (record.allocation,))
            case records.JobSubmitted():
                self._write_submission(record)
            case records.JobChanged():
                self._write_change(record)
            case records.NodeRegistered():
                name = record.registration.location.resource_id
                run(
                    "REPLACE INTO nodes VALUES (?,?,?)",
                    (name, record.instance, records.encode(record.registration)),
                )
            case records.NodeLost():
                run("DELETE FROM nodes WHERE name = ?", (record.name,))
                run("DELETE FROM slots WHERE node = ?", (record.name,))
            case records.Stored():
                run(
                    "INSERT INTO documents VALUES (?,?,?) "
                    "ON CONFLICT (kind, key) DO UPDATE SET data = excluded.data",
                    record,
                )
            case records.Erased():
                run("DELETE FROM documents WHERE kind = ? AND key = ?", record)
            case _:
                assert_never(record)

    def _write_submission(self, record: records.JobSubmitted) -> None:
        job = record.summary
        self._db.execute(
            "INSERT INTO jobs VALUES (?, NULL, ?, ?)", (job.id, sum(job.tasks.values()), records.encode(job))
        )
        self._db.execute("INSERT INTO specs VALUES (?,?)", (job.id, record.spec))
        self._db.execute("UPDATE cluster SET last_job = ?", (job.id,))
        if record.key:
            self._db.execute("INSERT INTO keys VALUES (?,?,?)", (job.id, job.label.user, record.key))

    def _write_change(self, record: records.JobChanged) -> None:
        job = record.summary
        self._db.execute("UPDATE jobs SET summary = ? WHERE id = ?", (records.encode(job), job.id))
        if job.state in ENDED:
            order = "SELECT coalesce(max(ended), 0) + 1 FROM jobs"
            self._db.execute(f"UPDATE jobs SET ended = ({order}) WHERE id = ?", (job.id,))
            for table in ("dispatched", "slots"):
                self._db.execute(f"DELETE FROM {table} WHERE job = ?", (job.id,))
