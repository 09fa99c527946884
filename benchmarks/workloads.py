"""The work that every contender runs, in a module that workers can import cheaply."""

import os
import subprocess
import time
from typing import Final

TRUE: Final = "/bin/true"


def echo(value: int) -> int:
    """Do nothing, but give the caller a result to check."""
    return value


def worker_pid(_index: int) -> int:
    # The pause keeps one worker from taking every call before the others are offered any.
    time.sleep(0.01)
    return os.getpid()


def run_true(_index: int) -> int:
    return subprocess.run([TRUE], check=False).returncode


class WrongResult(Exception):
    """A contender did not do the work that it was timed on."""


def check(actual: object, expected: object) -> None:
    if actual != expected:
        raise WrongResult(f"expected {expected!r:.200}, got {actual!r:.200}")
