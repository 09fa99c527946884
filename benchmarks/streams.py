"""Running word counts on Slotyard, at full speed or at a set pace, with a sink that notes what came when."""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

from benchmarks.contenders import SLOTS
from benchmarks.peers.tally import Latest
from benchmarks.workloads import check
from slotyard import Client, Flow, Job, JobStatus, Sink, Source, Stream

GROUP: Final = 100
"""Lines that fall due together. A marker, which is counted like any word, follows them."""
LANES: Final = 8
"""A split's markers take turns among this many words, so that they reach every subtask."""
MARKERS: Final = {f"@{split}.{lane}": lane for split in range(SLOTS) for lane in range(LANES)}


class Paced(Source[str]):
    """Gives each file's lines on a timetable, and catches up if it was held back."""

    def __init__(self, directory: Path, begins: float, period: float, groups: int) -> None:
        self.directory, self.begins, self.period, self.groups = directory, begins, period, groups

    def due(self, group: int) -> float:
        return self.begins + group * self.period

    def splits(self) -> range:
        return range(SLOTS)

    def read(self, split: int, position: tuple[int, int] | None) -> Iterator[tuple[str, object]]:
        offset, first = position or (0, 0)
        with (self.directory / f"{split}.txt").open("rb") as file:
            file.seek(offset)
            for number in range(first, self.groups * GROUP):
                group, place = divmod(number, GROUP)
                if not place and (early := self.due(group) - time.monotonic()) > 0:
                    time.sleep(early)
                line = file.readline()
                offset += len(line)
                marker = f" @{split}.{group % LANES}" if place == GROUP - 1 else ""
                yield line.decode() + marker, (offset, number + 1)


@dataclass(slots=True)
class Seen:
    """By one attempt of one subtask of the sink."""

    opened: float
    latest: Latest = field(default_factory=Latest)
    markers: dict[str, int] = field(default_factory=dict)
    arrivals: list[tuple[int, float]] = field(default_factory=list)
    """Each marker's group, and when its count came."""


class Keep(Sink[tuple[str, int]]):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def open(self, index: int) -> None:
        self._seen = Seen(time.monotonic())

    def write(self, records: Sequence[tuple[str, int]]) -> None:
        seen, now = self._seen, time.monotonic()
        seen.latest.add(records)
        for marker, lane in MARKERS.items():
            if count := seen.latest.counts.get(marker):
                first = seen.markers.get(marker) or next(n for word, n in records if word == marker) - 1
                seen.arrivals += [(each * LANES + lane, now) for each in range(first, count)]
                seen.markers[marker] = count

    def close(self) -> None:
        with tempfile.NamedTemporaryFile(dir=self._directory, suffix=".seen", delete=False) as file:
            pickle.dump(self._seen, file)


class Outcome(NamedTuple):
    counts: list[tuple[str, int]]
    seconds: float
    arrivals: list[tuple[int, float]]
    status: JobStatus


def run(
    client: Client,
    read: Callable[[Flow], Stream[str]],
    checkpoint_interval: float = 1,
    meanwhile: Callable[[Job], None] = lambda _: None,
) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        flow = Flow(
            "words",
            mode="streaming",
            parallelism=SLOTS,
            checkpoint_interval=checkpoint_interval,
            checkpoint_dir=Path(scratch, "checkpoints"),
        )
        read(flow).flat_map(str.split).key_by(lambda word: word).count().sink(Keep(Path(scratch)))
        job = client.submit(flow)
        meanwhile(job)
        status, ended = job.wait(), time.monotonic()
        parts: list[Seen] = [pickle.loads(path.read_bytes()) for path in Path(scratch).glob("*.seen")]
    parts.sort(key=lambda part: part.opened)
    whole = Latest()
    for part in parts:
        whole.counts |= part.latest.counts
        whole.updates += part.latest.updates
    check(status.restarts, 0)
    counts = [pair for pair in whole.checked() if pair[0] not in MARKERS]
    return Outcome(counts, ended - parts[0].opened, [x for part in parts for x in part.arrivals], status)
