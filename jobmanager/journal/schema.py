"""The journal's tables, and the version of its format."""

from typing import Final

FORMAT_VERSION: Final = 2
OLDEST_VERSION: Final = 2
"""No release wrote an earlier one."""
APPLICATION_ID: Final = int.from_bytes(b"Slot")

TABLES: Final = """
CREATE TABLE cluster (
    journal_id TEXT NOT NULL, epoch INTEGER NOT NULL,
    last_job INTEGER NOT NULL, last_allocation INTEGER NOT NULL
);
CREATE TABLE nodes (name TEXT PRIMARY KEY, instance TEXT NOT NULL, registration BLOB NOT NULL);
CREATE TABLE documents (kind TEXT, key TEXT, data BLOB NOT NULL, PRIMARY KEY (kind, key));

-- `ended` counts up in the order in which jobs end. `weight` is how many task rows the job may have.
CREATE TABLE jobs (id INTEGER PRIMARY KEY, ended INTEGER, weight INTEGER NOT NULL, summary BLOB NOT NULL);
CREATE INDEX jobs_by_end ON jobs (ended, weight);
-- Apart from `jobs`, so that a change of state does not rewrite a large spec.
CREATE TABLE specs (job INTEGER PRIMARY KEY, spec BLOB NOT NULL);
CREATE TABLE keys (job INTEGER PRIMARY KEY, user TEXT NOT NULL, key TEXT NOT NULL, UNIQUE (user, key));
-- Jobs that have left the history, whose rows are being deleted a slice at a time.
CREATE TABLE forgotten (job INTEGER PRIMARY KEY);

CREATE TABLE slots (
    allocation INTEGER PRIMARY KEY, job INTEGER NOT NULL, pool INTEGER NOT NULL, node TEXT NOT NULL,
    charged INTEGER NOT NULL, size BLOB NOT NULL
);
CREATE INDEX slots_by_job ON slots (job);
CREATE INDEX slots_by_node ON slots (node);
CREATE TABLE dispatched (
    job INTEGER, subtask INTEGER, attempt INTEGER NOT NULL, allocation INTEGER NOT NULL,
    PRIMARY KEY (job, subtask)
) WITHOUT ROWID;
CREATE TABLE attempts (
    job INTEGER, subtask INTEGER, number INTEGER, state TEXT NOT NULL, final INTEGER NOT NULL,
    node TEXT NOT NULL, reason TEXT NOT NULL, message TEXT NOT NULL, exit_code INTEGER, stderr TEXT NOT NULL,
    started REAL, ended REAL NOT NULL, peak_memory INTEGER, cpu_seconds REAL, next_memory INTEGER NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (job, subtask, number)
) WITHOUT ROWID;
-- `serial` is the order in which logs became complete, which is how a follower keeps its place.
CREATE TABLE logs (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL, subtask INTEGER NOT NULL, number INTEGER NOT NULL,
    node TEXT NOT NULL,
    UNIQUE (job, subtask, number)
);
CREATE INDEX logs_by_job ON logs (job, serial);
"""
