"""Lets runs take turns, so that drift in the machine's speed touches them all alike."""

import gc
from typing import Protocol


class Stepped(Protocol):
    seconds: float
    cpu_seconds: float

    def step(self) -> bool: ...


def take_turns(*runs: Stepped) -> None:
    gc.set_threshold(50_000, 20, 100)  # As in every daemon.
    while runs:
        runs = tuple(run for run in runs if run.step())
