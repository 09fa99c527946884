"""Moves applications through their states, and keeps their timers."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Final

from jobmanager.core.containers import Line
from jobmanager.core.decisions import Outlet, StateChanged
from jobmanager.core.objects import Application
from jobmanager.core.states import TRANSITIONS, ApplicationState

STARTING_SECONDS: Final = 300
COMPLETING_SECONDS: Final = 30
_HISTORY: Final = 64

_S = ApplicationState


class Timer(Enum):
    STATE = auto()
    PLACEHOLDERS = auto()


class Lifecycle:
    def __init__(self, outlet: Outlet, on_end: Callable[[Application], None]) -> None:
        self._outlet = outlet
        self._on_end = on_end
        self._timers: Line[tuple[Application, Timer, float]] = Line()
        self._deadlines: dict[tuple[Application, Timer], float] = {}

    def enter(self, application: Application, state: ApplicationState) -> None:
        """Checks the table and tells the listeners. Nothing else assigns an application's state."""
        assert state in TRANSITIONS[application.state], f"{application.id}: {application.state} -> {state}"
        application.state = state
        application.history.append(state)
        if len(application.history) > _HISTORY:
            # An Executor can go between Running and Completing without end.
            del application.history[_HISTORY // 2 : _HISTORY // 2 + 2]
        self._outlet.decisions.append(StateChanged(application, state))
        self.stop_timer(application, Timer.STATE)
        if state is _S.STARTING and application.submission.applicant.tags.get(
            "application.stateaware.disable"
        ):
            self.enter(application, _S.RUNNING)
        elif state is _S.STARTING:
            self.start_timer(application, Timer.STATE, STARTING_SECONDS)
        elif state is _S.COMPLETING and not application.submission.job:
            self.start_timer(application, Timer.STATE, COMPLETING_SECONDS)
        elif application.ended:
            self.stop_timer(application, Timer.PLACEHOLDERS)
            self._on_end(application)

    def asked(self, application: Application) -> None:
        if application.state is _S.NEW:
            self.enter(application, _S.ACCEPTED)
        elif application.state is _S.COMPLETING:
            self.enter(application, _S.RUNNING)

    def progressed(self, application: Application) -> None:
        """It has a new real allocation, or the last of its placeholders."""
        if application.state is _S.ACCEPTED:
            self.enter(application, _S.STARTING)
        elif application.state is _S.STARTING or application.state is _S.COMPLETING:
            self.enter(application, _S.RUNNING)

    def end(self, application: Application) -> None:
        if application.state is _S.FAILING:
            self.enter(application, _S.FAILED)
            return
        if application.state is not _S.COMPLETING:
            self.enter(application, _S.COMPLETING)
        self.enter(application, _S.COMPLETED)

    def start_timer(self, application: Application, timer: Timer, seconds: float) -> None:
        self._deadlines[application, timer] = deadline = self._outlet.now + seconds
        self._timers.put((application, timer, deadline), (deadline,))

    def stop_timer(self, application: Application, timer: Timer) -> None:
        if (deadline := self._deadlines.pop((application, timer), None)) is not None:
            self._timers.discard((application, timer, deadline))

    def has_timer(self, application: Application, timer: Timer) -> bool:
        return (application, timer) in self._deadlines

    def next_due(self) -> tuple[Application, Timer] | None:
        if not self._timers:
            return None
        application, timer, deadline = self._timers.first()
        if deadline > self._outlet.now:
            return None
        self.stop_timer(application, timer)
        return application, timer
