"""What the process that works in a slot can tell of each task's use of CPU and memory."""

import os
import resource
import sys
from typing import Final

from slotyard.runner.channel import Usage

SHORTEST_METERED_CALL: Final = 0.001
"""Seconds. Reading the meters would double the cost of a call that does nothing."""
_RSS_UNIT: Final = 1 if sys.platform == "darwin" else 1024
_RSS_ERROR: Final = 2 << 20
"""The kernel's counts of resident pages are approximate."""


def count_kills(events: bytes) -> int:
    """From a cgroup's `memory.events` or `memory.oom_control`."""
    return int(events.partition(b"oom_kill ")[2].partition(b"\n")[0] or 0)


class Meter:
    """A new process inherits the `ru_maxrss` of the one that spawned it, so only a rise says anything."""

    def __init__(self, kills_file: str) -> None:
        self._kills_file = os.open(kills_file, os.O_RDONLY) if kills_file else None
        self._kills = 0
        self._new_kills()
        self._own_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)

    def after_command(self, cpu_seconds: float, rss: int) -> Usage:
        """Takes the sum of CPU time and the largest `ru_maxrss` of the processes that were reaped."""
        if rss > self._own_rss:
            self._own_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Usage(cpu_seconds, _if_above(rss, self._own_rss), self._new_kills())

    def after_call(self, own_cpu_seconds: float) -> Usage:
        before, own_before = self._children, self._own_rss
        self._own_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._children = now = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_seconds = own_cpu_seconds + now.ru_utime - before.ru_utime + now.ru_stime - before.ru_stime
        peak = max(
            _if_above(self._own_rss, own_before),
            _if_above(now.ru_maxrss, max(before.ru_maxrss, self._own_rss)),
        )
        return Usage(cpu_seconds, peak, self._new_kills())

    def _new_kills(self) -> int:
        before = self._kills
        try:
            if self._kills_file is not None:
                self._kills = count_kills(os.pread(self._kills_file, 512, 0))
        except OSError:
            self._kills_file = None  # A call has closed it. The TaskManager reads the same count.
        return max(self._kills - before, 0)


def _if_above(rss: int, inherited: int) -> int:
    return rss * _RSS_UNIT if (rss - inherited) * _RSS_UNIT > _RSS_ERROR else -1
