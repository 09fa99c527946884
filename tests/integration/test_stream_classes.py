"""Keys of classes from the submitting script keep their state when a changed script restores it."""

from dataclasses import dataclass
from enum import Enum

import pytest

from slotyard import Flow
from tests.integration.streams import committed, drop, stream_until

pytestmark = pytest.mark.slow


def version(number, directory, **options):
    class Kind(Enum):
        WORD = 1

    @dataclass(frozen=True)
    class Word:
        text: str
        kind: Kind

        def shown(self):
            return f"{self.text} in {number}"

    flow = Flow(
        mode="streaming",
        parallelism=number,
        checkpoint_interval=0.2,
        checkpoint_dir=directory / "c",
        **options,
    )
    words = flow.read_text(directory / "in", watch=0.05, name="in").map(lambda text: Word(text, Kind.WORD))
    counts = words.key_by(lambda word: word).count(name="count")
    counts.map(lambda pair: (pair[0].shown(), pair[1])).write_jsonl(directory / "out", name="out")
    return flow


def test_counts_go_on_under_the_new_scripts_classes(cluster, tmp_path):
    client = cluster.start().client()
    drop(tmp_path / "in", "1.txt", ["a", "a"])
    old = client.submit(version(1, tmp_path))
    stream_until(old, lambda _: len(committed(tmp_path / "out")) == 2, "the first counts")
    savepoint = old.savepoint(tmp_path / "saved", stop=True)

    drop(tmp_path / "in", "2.txt", ["a"])
    new = client.submit(version(2, tmp_path, restore_from=savepoint))
    stream_until(new, lambda _: len(committed(tmp_path / "out")) == 3, "the next count")
    new.cancel()

    assert sorted(map(tuple, committed(tmp_path / "out"))) == [("a in 1", 1), ("a in 1", 2), ("a in 2", 3)]
