"""Tells each task's peak from samples of its slot's memory. Pure."""

from typing import Final, NamedTuple

_LATEST_OUTCOME: Final = 1.0
"""Samples older than this many seconds are all of the task that still runs."""
_SHORTEST_SAMPLED: Final = 0.05
"""A sample of a shorter task says little of its peak."""


class Sample(NamedTuple):
    held: int
    mapped: int
    at: float


class Peaks:
    def __init__(self) -> None:
        self._samples: list[Sample] = []

    def add(self, sample: Sample) -> None:
        samples = self._samples
        while len(samples) > 1 and samples[1].at < sample.at - _LATEST_OUTCOME:
            first, second = samples[:2]
            samples[:2] = [Sample(max(first.held, second.held), max(first.mapped, second.mapped), second.at)]
        samples.append(sample)

    def of_task(self, started: float, ended: float, largest_rss: int) -> int:
        """Bytes, or -1. `largest_rss`, or -1, catches a spike between samples, but counts mapped files."""
        if ended - started < _SHORTEST_SAMPLED:
            return largest_rss
        own = [sample for sample in self._samples if started <= sample.at <= ended]
        if not own:
            return largest_rss
        return max(*(each.held for each in own), largest_rss - max(each.mapped for each in own)) or -1

    def forget_until(self, time: float) -> None:
        if self._samples and self._samples[0].at <= time:
            self._samples = [sample for sample in self._samples if sample.at > time]
