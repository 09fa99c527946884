"""The states of jobs and tasks, and the reasons why a task ends, by the names that users see."""

from enum import StrEnum
from typing import Final


class JobState(StrEnum):
    """FINISHED, FAILED and CANCELED are final."""

    CREATED = "CREATED"
    RUNNING = "RUNNING"
    RESTARTING = "RESTARTING"
    FAILING = "FAILING"
    CANCELLING = "CANCELLING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"


class TaskState(StrEnum):
    """The state of one attempt. FINISHED, FAILED and CANCELED are final."""

    CREATED = "CREATED"
    SCHEDULED = "SCHEDULED"
    DEPLOYING = "DEPLOYING"
    INITIALIZING = "INITIALIZING"
    RUNNING = "RUNNING"
    CANCELING = "CANCELING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"


class Reason(StrEnum):
    """Why an attempt did not finish."""

    EXIT_CODE = "exit-code"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out-of-memory"
    TIME_LIMIT = "time-limit"
    NODE_LOST = "node-lost"
    NODE_FAULT = "node-fault"
    PREEMPTED = "preempted"
    CANCELED = "canceled"
    LAUNCH_FAILED = "launch-failed"
    EXCEPTION = "exception"
    DEPENDENCY_FAILED = "dependency-failed"
    INPUT_LOST = "input-lost"


ENDED: Final = frozenset({"FINISHED", "FAILED", "CANCELED"})
"""The final states, which jobs and tasks spell alike."""


POOL_FAILING: Final = "pool-failing"
"""The reason for a wait when every pool that could end it is failing."""
