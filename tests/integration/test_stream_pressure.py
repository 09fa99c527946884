"""Windows, timers and two-phase sinks across crashes, and a flow behind a sink that cannot keep up."""

import os
import signal
import time
from collections import Counter

import psutil
import pytest

from slotyard import Flow, Sink, Source
from tests.integration.streams import committed, next_checkpoint, stream_until
from tests.support import lines_of, until

pytestmark = pytest.mark.slow

MIB = 2**20


class Events(Source):
    """Three partitions of (key, second). The last stays silent, and "a" occurs once, early in a window."""

    def __init__(self, directory):
        self.directory = directory

    def splits(self):
        return range(3)

    def allowed(self):
        """The test lets event time advance by making files."""
        return max((int(path.suffix[1:]) for path in self.directory.glob("upto.*")), default=0)

    def read(self, split, position):
        second = position or 0
        while split == 2 and not (self.directory / "end").exists():
            time.sleep(0.02)
        while split < 2:
            ending = (self.directory / "end").exists()
            if second < self.allowed():
                yield self.event(split, second), second + 1
                second += 1
            elif ending:
                return
            else:
                time.sleep(0.02)

    @staticmethod
    def event(split, second):
        return "a" if (split, second) == (0, 21) else f"k{(second + split) % 5}", second


class SlowFiles(Sink):
    """Commits by renaming. When the test asks, it dies once between a checkpoint and that commit."""

    def __init__(self, directory):
        self.directory, self.rows = directory, []

    def write(self, records):
        time.sleep(0.05)
        self.rows += records

    def prepare(self):
        if not self.rows:
            return None
        name = os.urandom(8).hex()
        (self.directory / f"staged-{name}").write_text(
            "".join(f'["{k}",{a},{b},{n}]\n' for k, a, b, n in self.rows)
        )
        self.rows = []
        return name

    def commit(self, name):
        try:
            (self.directory / "die").unlink()
        except FileNotFoundError:
            if (staged := self.directory / f"staged-{name}").exists():
                staged.rename(self.directory / f"part-{name}")
        else:
            os.kill(os.getpid(), signal.SIGKILL)


def windows_before(end):
    events = (Events.event(split, second) for split in range(2) for second in range(end))
    counts = Counter((key, second // 10 * 10) for key, second in events)
    return sorted((key, start, start + 10, count) for (key, start), count in counts.items())


def test_windows_commit_once_through_a_lost_node_rescales_and_a_death_before_commit(cluster, tmp_path):
    cluster.start(taskmanagers=2, slots=2)
    flow = Flow(
        "windows", mode="streaming", parallelism=2, checkpoint_interval=0.3, checkpoint_dir=tmp_path / "saved"
    )
    # The delay is a step of event time, so that a partition that rests between steps is never late.
    events = flow.source(Events(tmp_path), event_time=lambda event: event[1], max_delay=20, idle_after=0.2)
    counts = events.key_by(lambda event: event[0]).window("10s").count(name="windows")
    counts.sink(SlowFiles(tmp_path))
    counts.write_jsonl(tmp_path / "out")
    job = cluster.client().submit(flow)

    def advance(second):
        """Windows close although one partition is silent."""
        (tmp_path / f"upto.{second}").touch()
        closed = windows_before(max(second - 25, 0))
        stream_until(job, lambda _: len(committed(tmp_path)) >= len(closed), f"the windows up to {second}")
        next_checkpoint(job)
        assert sorted(committed(tmp_path)) == closed

    advance(15)
    advance(35)  # Now "a" is only in a checkpoint, with its timer.
    lost = cluster.taskmanagers[job.status().allocations[0].node]
    lost.kill()
    stream_until(job, lambda status: status.restarts, "the restart")
    lost.start()
    for parallelism, second in ((4, 55), (1, 75)):
        job.resize(parallelism=parallelism, wait=True, timeout=60)
        advance(second)
    restarts = job.status().restarts
    (tmp_path / "die").touch()
    advance(95)
    assert job.status().restarts == restarts + 1

    (tmp_path / "upto.100").touch()
    (tmp_path / "end").touch()
    assert job.wait(60).stream.late_records == 0
    assert ("a", 20, 30, 1) in windows_before(100)
    assert sorted(committed(tmp_path)) == sorted(committed(tmp_path / "out")) == windows_before(100)


class Endless(Source):
    """Records of a kilobyte, as fast as they are taken."""

    def __init__(self, directory):
        self.directory = directory

    def splits(self):
        return range(2)

    def read(self, split, position):
        (self.directory / f"runner.{os.getpid()}").touch()
        for number in range(position or 0, 2**62):
            yield (number % 50, os.urandom(1000)), number + 1


class Slow(Sink):
    """Takes 2,000 records a second, and notes each thousand."""

    def __init__(self, directory):
        self.directory, self.taken = directory, 0

    def write(self, records):
        time.sleep(len(records) / 2000)
        thousands, self.taken = divmod(self.taken + len(records), 1000)
        with (self.directory / "taken").open("a") as taken:
            taken.write("1000\n" * thousands)


@pytest.mark.parametrize("interval", ["300ms", "1h"])
def test_behind_a_slow_sink_memory_stays_flat_and_checkpoints_complete(shared, tmp_path, interval):
    flow = Flow(
        "slow",
        mode="streaming",
        parallelism=2,
        checkpoint_interval=interval,
        checkpoint_timeout=20,
        checkpoint_dir=tmp_path / "saved",
    )
    latest = flow.source(Endless(tmp_path)).key_by(lambda record: record[0]).reduce(lambda _, record: record)
    latest.sink(Slow(tmp_path))
    job = shared.client().submit(flow)

    def memory_after(thousands):
        stream_until(job, lambda _: len(lines_of(tmp_path / "taken")) >= thousands, "the sink")
        runners = [int(path.suffix[1:]) for path in tmp_path.glob("runner.*")]
        pids = runners + [daemon.pid for daemon in shared.taskmanagers.values()]
        return sum(psutil.Process(pid).memory_info().rss for pid in pids)

    # Unchecked, the sources would add hundreds of megabytes in this time.
    early = memory_after(4)
    assert memory_after(16) - early < 24 * MIB
    until(lambda: job.status().stream.metrics.back_pressure > 0.3, what="back-pressure to show")
    if interval != "1h":
        next_checkpoint(job)
    assert os.path.isdir(job.savepoint(tmp_path / "kept", stop=True))
    assert job.status().restarts == 0
