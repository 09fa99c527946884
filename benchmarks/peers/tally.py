"""How a peer's program hands its counts and its timing back."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.workloads import check


class Latest:
    """The sink of a running count. It takes every update, and keeps each word's last."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.updates = 0

    def add(self, updates: Sequence[tuple[str, int]]) -> None:
        self.counts.update(updates)
        self.updates += len(updates)

    def checked(self) -> list[tuple[str, int]]:
        check(self.updates, sum(self.counts.values()))
        return list(self.counts.items())


def save(output: str, started: float, counts: Sequence[tuple[str, int]], ended: float | None = None) -> None:
    """Times are from `time.monotonic`, which all processes on Linux share."""
    Path(output).write_text(json.dumps([started, ended or time.monotonic(), counts]))
