"""The queues.yaml in force: which one a JobManager starts with, and how the journal keeps it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Final

import structlog

from jobmanager.core.config import Config
from jobmanager.core.rmproxy import RMProxy
from jobmanager.journal.journal import Journal
from jobmanager.scheduling.records import Stored
from slotyard.errors import InvalidRequest

if TYPE_CHECKING:
    from jobmanager.config.loading import Loaded

log = structlog.get_logger()

_KIND: Final = "config"
_IN_FORCE: Final = "in-force"
_LAST_FILE: Final = "last-file"


@dataclass(frozen=True, slots=True)
class QueuesFile:
    text: str
    config: Config


def load(text: str) -> "Loaded":
    # The YAML parser costs memory and start-up time that a cluster with no file has no use for.
    from jobmanager.config import loading

    return loading.load(text)


def read_queues_file(path: Path) -> QueuesFile:
    from slotyard.yaml_nodes import read_text

    text = read_text(path)
    return QueuesFile(text, _valid(text, str(path)))


def record_of(text: str) -> Stored:
    return Stored(_KIND, _IN_FORCE, text.encode())


async def text_in_force(journal: Journal) -> str:
    documents = await journal.read(lambda reader: reader.documents(_KIND))
    return documents.get(_IN_FORCE, b"").decode()


async def config_at_start(journal: Journal, file: QueuesFile | None) -> Config | None:
    """A file that has not changed since the last start does not undo what was applied since."""
    documents = await journal.read(lambda reader: reader.documents(_KIND))
    if file and documents.get(_LAST_FILE) != file.text.encode():
        await journal.commit([record_of(file.text), Stored(_KIND, _LAST_FILE, file.text.encode())])
        return file.config
    if _IN_FORCE not in documents:
        return None
    if file and documents[_IN_FORCE] == documents[_LAST_FILE]:
        return file.config
    if file:
        log.info("queues_file_not_used", cause="it has not changed since another was applied")
    return _valid(documents[_IN_FORCE].decode(), "the journal's queues.yaml")


def _valid(text: str, name: str) -> Config:
    from jobmanager.config.loading import format_problem

    loaded = load(text)
    errors = [format_problem(name, each.line, each.message) for each in loaded.problems if not each.warning]
    if loaded.config:
        errors += [f"{name}: {conflict}" for conflict in RMProxy().conflicts(loaded.config)]
    if errors or loaded.config is None:
        raise InvalidRequest("\n".join(errors))
    for each in loaded.problems:
        log.warning("queues_file_warning", problem=format_problem(name, each.line, each.message))
    return loaded.config
