"""Collects what is wrong with a file, so that one pass reports all of it."""

from dataclasses import dataclass
from typing import Final

LISTED: Final = 500
"""Of errors, and of warnings. The rest are counted."""


@dataclass(frozen=True, slots=True)
class Problem:
    line: int
    """From 1, or 0 for the file as a whole."""
    message: str
    """The cause, and perhaps a second line with the way out."""
    warning: bool = False


class Report:
    def __init__(self) -> None:
        self.errors = 0
        self._warnings = 0
        self._problems: list[Problem] = []

    def error(self, line: int, message: str) -> None:
        self.errors += 1
        if self.errors <= LISTED:
            self._problems.append(Problem(line, message))

    def warn(self, line: int, message: str) -> None:
        self._warnings += 1
        if self._warnings <= LISTED:
            self._problems.append(Problem(line, message, warning=True))

    def problems(self) -> list[Problem]:
        unlisted = [
            Problem(0, f"only the first {LISTED} of {count:,} {kind} are listed", kind == "warnings")
            for kind, count in (("errors", self.errors), ("warnings", self._warnings))
            if count > LISTED
        ]
        return sorted(dict.fromkeys(unlisted + self._problems), key=lambda problem: problem.line)
