"""The state machine of an application."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Final


class ApplicationState(StrEnum):
    NEW = "New"
    ACCEPTED = "Accepted"
    """It has asked for something."""
    STARTING = "Starting"
    """It has its first allocation, or all of its placeholders."""
    RUNNING = "Running"
    COMPLETING = "Completing"
    """It holds nothing and waits for nothing."""
    RESUMING = "Resuming"
    FAILING = "Failing"
    COMPLETED = "Completed"
    FAILED = "Failed"
    REJECTED = "Rejected"


_S = ApplicationState

TRANSITIONS: Final[Mapping[ApplicationState, frozenset[ApplicationState]]] = {
    _S.NEW: frozenset({_S.ACCEPTED, _S.REJECTED, _S.COMPLETING}),
    _S.ACCEPTED: frozenset({_S.STARTING, _S.COMPLETING, _S.FAILING, _S.RESUMING}),
    _S.STARTING: frozenset({_S.RUNNING, _S.COMPLETING}),
    _S.RUNNING: frozenset({_S.COMPLETING}),
    _S.COMPLETING: frozenset({_S.RUNNING, _S.COMPLETED}),
    _S.RESUMING: frozenset({_S.ACCEPTED, _S.COMPLETING}),
    _S.FAILING: frozenset({_S.FAILED}),
    _S.COMPLETED: frozenset(),
    _S.FAILED: frozenset(),
    _S.REJECTED: frozenset(),
}
