import re

import pytest

from slotyard.runner.deployment import encode
from slotyard.runner.program import Unrecoverable
from slotyard.runner.streaming import files
from slotyard.runner.streaming.base import Counts, State
from slotyard.runner.streaming.folder import JobFolder
from slotyard.runner.streaming.restore import Checkpoint

STATES = [
    State({0: b"zero", 3: b"three"}, [b"a", b"b", b"c"], [b"first"]),
    State({4: b"four", 7: b"seven"}, [b"d"], [b"second"]),
]


@pytest.fixture
def folder(tmp_path):
    folder = JobFolder(str(tmp_path), "run-1")
    folder.create()
    return folder


def take(folder, number, attempt=1):
    (directory := folder.checkpoint(number)).mkdir()
    parts = []
    for index, state in enumerate(STATES):
        saved = {"counts": files.Saved("count", state), "empty": files.Saved("sink", State(union=[b""]))}
        entries = files.write_part(files.part_path(directory, 0, index), saved)
        parts.append(files.Part(0, index, entries, files.Tally(2, 1, 50.0 + index)))
    return encode(files.write_metadata(directory, files.Metadata("run-1", attempt, number, 8, parts)))


def kept(folder):
    return sorted(int(path.name[4:]) for path in folder.path.glob("chk-*"))


def test_state_is_shared_out_for_any_parallelism(folder):
    checkpoint, union = Checkpoint.named_by(take(folder, 1)), [b"first", b"second"]

    assert checkpoint.state("counts", "count", 1, 2) == State(STATES[1].keyed, [b"d"], union)
    assert [checkpoint.state("counts", "count", index, 3) for index in range(3)] == [
        State({0: b"zero"}, [b"a", b"b"], union),
        State({3: b"three", 4: b"four"}, [b"c"], union),
        State({7: b"seven"}, [b"d"], union),
    ]
    assert checkpoint.counts() == Counts(late=4, bad=2)
    assert checkpoint.watermark(0) == 50


def test_state_is_claimed_by_name_and_kind(folder):
    checkpoint = Checkpoint.named_by(take(folder, 1))

    assert checkpoint.unclaimed({"counts": "count", "new": "sum"}) == []
    assert checkpoint.unclaimed({"renamed": "count"}) == ["'counts' (count)"]
    assert checkpoint.unclaimed({"counts": "fold"}) == ["'counts' (count, but now fold)"]
    assert checkpoint.state("counts", "fold") is None


@pytest.mark.parametrize("name", ["metadata", "state-0-1"])
def test_any_changed_or_lost_byte_is_reported_with_the_older_checkpoint(folder, name):
    take(folder, 1)
    handle, path = take(folder, 2), folder.checkpoint(2) / name
    good = path.read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good)))
    expected = f'(?s){re.escape(str(path))} .*restore_from="{re.escape(str(folder.checkpoint(1)))}"'

    for damaged in (*flipped, *(good[:size] for size in range(0, len(good), 7)), None):
        path.unlink() if damaged is None else path.write_bytes(damaged)
        with pytest.raises(Unrecoverable, match=expected):
            Checkpoint.named_by(handle).verify()


def test_another_format_is_named(folder, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(files, "_HEADER", b"slotyard-state\x02\x00")
        handle = take(folder, 1)

    with pytest.raises(Unrecoverable, match="is in format 2, and this Slotyard reads format 1"):
        Checkpoint.named_by(handle)


def test_a_jobs_folder_stands_for_its_latest_whole_checkpoint(folder, tmp_path):
    take(folder, 9)
    take(folder, 10)
    folder.checkpoint(11).mkdir()

    assert Checkpoint.at(folder.path).directory == folder.checkpoint(10)
    with pytest.raises(Unrecoverable, match=f"such as {folder.path}"):
        Checkpoint.at(tmp_path)
    with pytest.raises(Unrecoverable, match="does not exist"):
        Checkpoint.at(tmp_path / "absent")


def test_a_savepoint_outlasts_its_job_and_can_be_moved(folder, tmp_path):
    savepoint = folder.copy(Checkpoint.named_by(take(folder, 1)).metadata, tmp_path / "savepoints")
    folder.remove()

    restored = Checkpoint.at(savepoint.rename(tmp_path / "moved"))

    assert restored.state("counts", "count").keyed == STATES[0].keyed | STATES[1].keyed
    assert folder.was_removed
    with pytest.raises(Unrecoverable, match="node lab5 does not see"):
        folder.require("lab5")


def test_pruning_keeps_two_and_the_one_under_way(folder):
    for number in (1, 2, 4, 5):
        take(folder, number)
    for number in (3, 6):
        folder.checkpoint(number).mkdir()

    folder.prune(up_to=5, completed=4)

    assert kept(folder) == [2, 4, 6]


def test_a_superseded_attempt_cannot_roll_back_its_successors_checkpoints(folder):
    for number, attempt in ((1, 1), (2, 1), (3, 3)):
        take(folder, number, attempt)

    folder.roll_back(completed=1, attempt=2)

    assert kept(folder) == [1, 3]
