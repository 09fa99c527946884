"""A streaming word count that is fed without a break, and whose committed output a test can check."""

import json
import os
import random
import threading
from collections import Counter

from slotyard import Flow
from tests.cluster import ENDED
from tests.support import lines_of, until


def committed(directory):
    return [tuple(json.loads(line)) for part in directory.glob("part-*") for line in lines_of(part)]


def running_counts(words):
    """What any run that loses and repeats nothing commits, in sorted order."""
    return sorted((word, n) for word, total in Counter(words).items() for n in range(1, total + 1))


def drop(directory, name, lines):
    """Puts a whole file in a watched directory."""
    directory.mkdir(exist_ok=True)
    (draft := directory.with_name(f"{directory.name}.draft")).write_text("".join(f"{x}\n" for x in lines))
    draft.rename(directory / name)


def stream_until(job, condition, what):
    """The job's stream status once it runs and meets the condition. A job that ends fails the test."""

    def met():
        status = job.status()
        assert status.state not in ENDED, f"while waiting for {what}, the job ended: {status.error}"
        return status.stream.metrics and condition(status) and status.stream

    return until(met, 60, what)


def next_checkpoint(job, slots=None):
    """Waits for a checkpoint that begins after this call."""
    target = job.status().stream.checkpoints + 2
    return stream_until(
        job,
        lambda status: status.stream.checkpoints >= target and slots in (None, status.stream.slots),
        f"a checkpoint in {slots or 'its'} slots",
    )


def noting_runners(directory):
    def note(batch):
        (directory / f"runner.{os.getpid()}.{os.environ['SLOTYARD_NODE']}").touch()
        return batch

    return note


class WordCount:
    """Files keep arriving until `finish`, so every disturbance finds records in flight and uncommitted."""

    def __init__(self, cluster, directory, earlier=(), **options):
        self.directory, self.out, self.words = directory, directory / "out", list(earlier)
        self._chance, self._enough = random.Random(6), threading.Event()
        self._feeder = threading.Thread(target=self._feed, daemon=True)
        self._drop()
        defaults = {"parallelism": 2, "checkpoint_interval": 0.3, "checkpoint_dir": directory / "checkpoints"}
        flow = Flow("words", mode="streaming", **(defaults | options))
        words = flow.read_text(directory / "in", watch=0.05).flat_map(str.split)
        counts = words.key_by(lambda word: word).count(name="counts")
        counts.map_batches(noting_runners(directory)).write_jsonl(self.out)
        self.job = cluster.client().submit(flow)

    def __enter__(self):
        self._feeder.start()
        return self

    def __exit__(self, *exception):
        self._enough.set()
        self._feeder.join()

    def runners(self):
        """The pid and the node of each runner that has counted."""
        names = (path.name.split(".") for path in self.directory.glob("runner.*"))
        return sorted((int(pid), node) for _, pid, node in names)

    def commits_more(self, slots=None):
        before = len(committed(self.out))
        next_checkpoint(self.job, slots)
        return stream_until(self.job, lambda _: len(committed(self.out)) > before, "more output")

    def finish(self):
        self.__exit__()
        stream_until(self.job, lambda _: len(committed(self.out)) >= len(self.words), "all of the output")
        self.job.savepoint(self.directory / "savepoints", stop=True)
        assert sorted(committed(self.out)) == running_counts(self.words)
        return self.job.status()

    def _drop(self):
        words = [f"w{self._chance.randrange(200)}" for _ in range(60)]
        lines = [" ".join(words[at : at + 6]) for at in range(0, len(words), 6)]
        drop(self.directory / "in", f"{len(self.words)}.txt", lines)
        self.words += words

    def _feed(self):
        while not self._enough.wait(0.04):
            self._drop()
