"""Streaming sinks publish exactly what completed checkpoints hold."""

import os
import random
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from slotyard.flow.connectors import Sink, user_sink
from slotyard.runner.connectors.rolling import RollingSink
from slotyard.runner.connectors.text import TextSink
from slotyard.runner.program import OperatorFailed, Setting


def job(name="job"):
    return Setting(name, 1, Path(), 0, 1)


def output(directory="out"):
    return [line for part in sorted(Path(directory).glob("part-*")) for line in part.read_text().split()]


def started(name="job", restored=(), directory="out", **options):
    sink = RollingSink(TextSink(directory, **options))
    sink.begin(restored, job(name))
    return sink, sink.open_writer(0, 1, restored, job(name))


def staged(writer, checkpoint, *records):
    writer.write(list(records))
    return [writer.snapshot(checkpoint)]


class Crash(BaseException):
    pass


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def rng(request, monkeypatch):
    """Also cuts short, at random, any step that changes the directory."""
    rng = random.Random(request.param)

    def fragile(call):
        def step(*arguments, **options):
            if rng.random() < 0.04:
                raise Crash
            return call(*arguments, **options)

        return step

    for name in ("rename", "touch", "unlink", "mkdir"):
        monkeypatch.setattr(Path, name, fragile(getattr(Path, name)))
    monkeypatch.setattr(os, "fsync", fragile(os.fsync))
    return rng


def insist(step, *arguments):
    for _ in range(2):
        while True:
            with suppress(Crash):
                step(*arguments)
                break


@pytest.mark.parametrize("rng", range(20), indirect=True)
def test_output_is_exact_through_crashes_rescales_and_stale_attempts(rng):
    sink, ids, numbers = RollingSink(TextSink("out")), count(1), count()
    insist(sink.begin, [], job())
    state, completed, expected, stale = [], 0, [], []
    for _ in range(8):
        width, writers, written = rng.randint(1, 3), [], []
        with suppress(Crash):
            writers.extend(sink.open_writer(index, width, state, job()) for index in range(width))
            for _ in range(rng.randrange(5)):
                checkpoint = next(ids)
                for writer in rng.choices(writers, k=2):
                    written.append(str(next(numbers)))
                    writer.write(written[-1:])
                snapshots = [writer.snapshot(checkpoint) for writer in writers]
                if rng.random() < 0.7:
                    state, completed, expected, written = snapshots, checkpoint, expected + written, []
                for writer in rng.sample(writers, rng.randint(0, width)):
                    writer.completed(completed)
                for writer in rng.sample(stale, min(len(stale), 2)):
                    writer.write(["stale"])
                    writer.completed(completed)
                assert set(output()) <= set(expected)
        for writer in writers:
            with suppress(Crash, ValueError, OperatorFailed):  # A barrier reaches it too late.
                writer.snapshot(next(ids))
                stale.append(writer)
    insist(sink.end, state, job())

    assert sorted(output()) == sorted(expected)
    assert all(name.startswith("part-") for name in os.listdir("out"))
    for writer in stale:
        writer.close()


def test_parts_appear_on_completion_in_order_and_never_empty():
    _, writer = started()
    staged(writer, 1, "a")
    staged(writer, 2)
    staged(writer, 9, "b")
    staged(writer, 10, "c")
    assert output() == []

    writer.completed(9)
    assert output() == ["a", "b"]
    writer.completed(10)
    assert output() == ["a", "b", "c"]
    assert len(list(Path("out").glob("part-*"))) == 3


def test_leftovers_and_receipts_go_while_the_job_runs():
    sink, lost = started()
    staged(lost, 1, "lost")
    writer = sink.open_writer(0, 1, [], job())
    for checkpoint in (2, 3):
        staged(writer, checkpoint, *"a"[: 3 - checkpoint])
        writer.completed(checkpoint)

    assert list(Path("out").glob(".staging-*/*")) == []


def test_a_part_may_be_taken_away_but_a_staged_file_may_not():
    sink, writer = started()
    state = staged(writer, 1, "a")
    writer.completed(1)
    next(Path("out").glob("part-*")).unlink()
    writer = sink.open_writer(0, 1, state, job())
    assert output() == []

    state = staged(writer, 2, "b")
    next(Path("out").glob(".staging-*/0000000001-*")).unlink()
    with pytest.raises(OperatorFailed, match="neither committed nor staged"):
        sink.open_writer(0, 1, state, job())


@pytest.mark.parametrize("was_lost", [False, True])
def test_jobs_restored_from_savepoints_go_on_in_one_directory(was_lost):
    state = []
    for name in "abc":
        sink, writer = started(name, state)
        state = staged(writer, 1, name)
        staged(writer, 2, "dropped")
        if not was_lost or name == "c":
            sink.end(state, job(name))

    assert output() == ["a", "b", "c"]
    assert len(os.listdir("out")) == 3


def test_output_from_after_the_savepoint_is_refused_or_overwritten():
    sink, writer = started()
    savepoint = staged(writer, 1, "a")
    sink.end(staged(writer, 2, "b"), job())

    with pytest.raises(OperatorFailed, match="output that is not from before the savepoint"):
        started("second", savepoint)
    with pytest.raises(OperatorFailed, match="already holds output, such as"):
        started("fresh")
    assert output() == ["a", "b"]
    started("second", savepoint, overwrite=True)
    assert output() == ["a"]


def test_a_restore_into_another_directory_commits_what_the_old_one_lacks():
    _, writer = started()
    started("second", staged(writer, 1, "a"), "new")

    assert (output("out"), output("new")) == (["a"], [])


def test_a_directory_has_one_writer():
    _, writer = started()
    staged(writer, 1, "a")
    with pytest.raises(OperatorFailed, match="two sinks of this flow"):
        started()
    with pytest.raises(OperatorFailed, match="another job is writing"):
        started("second")

    started("second", overwrite=True)
    with pytest.raises(OperatorFailed):
        writer.completed(1)
    assert output() == []


class Ledger(Sink):
    def __init__(self):
        self.held, self.committed = [], []

    def write(self, records):
        self.held += records

    def prepare(self):
        token, self.held = "".join(self.held), []
        return token or None

    def commit(self, token):
        self.committed.append(token)


def test_a_users_sink_commits_only_what_checkpoints_hold():
    ledger = Ledger()
    sink = user_sink(ledger)
    writer = sink.open_writer(3, 4, [], job())
    staged(writer, 1, "a")
    staged(writer, 2)
    state = staged(writer, 3, "b")
    staged(writer, 4, "c")
    writer.completed(5)
    assert ledger.committed == []

    writer.completed(2)
    assert ledger.committed == ["a"]
    sink.open_writer(0, 2, state, job())
    assert ledger.committed == ["a"]
    sink.open_writer(1, 2, state, job())
    sink.end(state, job())
    assert ledger.committed == ["a", "a", "b", "a", "b"]
