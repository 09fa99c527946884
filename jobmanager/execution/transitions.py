"""The state machines of a job and of an attempt."""

from collections.abc import Mapping
from typing import Final

from slotyard.states import JobState as Job
from slotyard.states import TaskState as Task

JOB: Final[Mapping[Job, frozenset[Job]]] = {
    Job.CREATED: frozenset({Job.RUNNING, Job.FAILING, Job.CANCELLING}),
    Job.RUNNING: frozenset({Job.RESTARTING, Job.FINISHED, Job.FAILING, Job.CANCELLING}),
    Job.RESTARTING: frozenset({Job.RUNNING, Job.FAILING, Job.CANCELLING}),
    Job.FAILING: frozenset({Job.FAILED, Job.CANCELLING}),
    Job.CANCELLING: frozenset({Job.CANCELED}),
    Job.FINISHED: frozenset(),
    Job.FAILED: frozenset(),
    Job.CANCELED: frozenset(),
}

_ENDS: Final = frozenset({Task.FINISHED, Task.FAILED, Task.CANCELED})

TASK: Final[Mapping[Task, frozenset[Task]]] = {
    Task.CREATED: frozenset({Task.SCHEDULED, Task.CANCELED, Task.FAILED}),
    # Back to CREATED when its input must be computed again.
    Task.SCHEDULED: frozenset({Task.CREATED, Task.DEPLOYING, Task.CANCELED, Task.FAILED}),
    # Back to SCHEDULED once its node confirms that it never started. A short task ends with no word between.
    Task.DEPLOYING: _ENDS | {Task.SCHEDULED, Task.INITIALIZING, Task.RUNNING, Task.CANCELING},
    Task.INITIALIZING: _ENDS | {Task.RUNNING, Task.CANCELING},
    Task.RUNNING: _ENDS | {Task.CANCELING},
    # A task that finished before the cancel reached it keeps its result.
    Task.CANCELING: frozenset({Task.CANCELED, Task.FINISHED}),
    Task.FINISHED: frozenset(),
    Task.FAILED: frozenset(),
    Task.CANCELED: frozenset(),
}


class IllegalTransition(RuntimeError):
    """A bug: a state change that its table does not allow."""
