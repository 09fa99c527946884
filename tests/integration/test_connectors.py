"""Each connector in a real flow on two nodes."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import time

import pytest
from confluent_kafka import Producer

from slotyard import FixedDelay, Flow, InvalidRequest, JobFailed, Sink, Source
from tests.cluster import clean_environment
from tests.files import saved
from tests.integration.streams import committed, stream_until
from tests.support import ROOT, lines_of

pytestmark = pytest.mark.slow


def streaming(directory, **options):
    options = {"parallelism": 2, "checkpoint_interval": 0.1, **options}
    return Flow("connectors", mode="streaming", checkpoint_dir=directory / "checkpoints", **options)


def test_rows_survive_every_format(shared, tmp_path):
    rows = [{"n": n, "note": f"line\n{n}"} for n in range(3000)]
    with shared.client() as client:
        flow = streaming(tmp_path)
        stream = flow.from_iterable(rows)
        stream.write_csv(tmp_path / "csv", compression="gzip")
        stream.write_jsonl(tmp_path / "jsonl")
        stream.write_parquet(tmp_path / "parquet")
        flow.run(client)

        flow = streaming(tmp_path, parallelism=3)
        streams = [flow.read_jsonl(tmp_path / "jsonl"), flow.read_parquet(tmp_path / "parquet")]
        found = flow.read_csv(tmp_path / "csv", converters={"n": int}).union(*streams).collect(client)
    assert sorted(found, key=lambda row: row["n"]) == [row for row in rows for _ in range(3)]
    assert all(name.startswith("part-") for name in os.listdir(tmp_path / "csv"))


def test_a_stream_that_reads_its_own_output_is_refused(shared, tmp_path):
    part = saved(tmp_path / "out" / "part-0", "old\n")
    flow = streaming(tmp_path)
    flow.read_text(tmp_path / "out").write_text(tmp_path / "out", overwrite=True)
    with shared.client() as client, pytest.raises(InvalidRequest, match="its own output"):
        flow.run(client)
    assert os.path.exists(part)


@pytest.mark.parametrize("mode", ["batch", "streaming"])
def test_users_connectors_are_exactly_once_through_a_failure(shared, tmp_path, mode):
    class Numbers(Source):
        def splits(self):
            return range(3)

        def read(self, split, position):
            for number in range(position or split, 300, 3):
                if number == 150 and not (tmp_path / "failed").exists():
                    while mode == "streaming" and not any(tmp_path.glob("*.done")):
                        time.sleep(0.01)
                    (tmp_path / "failed").touch()
                    raise ConnectionError
                yield number, number + 3

    class Files(Sink):
        def open(self, index):
            self.held = []

        def write(self, records):
            self.held += records

        def prepare(self):
            if self.held:
                path = tmp_path / os.urandom(8).hex()
                path.write_text("".join(f"{number}\n" for number in self.held))
                self.held = []
                return path
            return None

        def commit(self, token):
            if token.exists():
                token.rename(token.with_suffix(".done"))

    restart = FixedDelay(1, delay=0)
    flow = (
        streaming(tmp_path, restart=restart) if mode == "streaming" else Flow(parallelism=2, restart=restart)
    )
    flow.source(Numbers()).sink(Files())
    with shared.client() as client:
        flow.run(client)

    assert (tmp_path / "failed").exists()
    assert sorted(int(line) for path in tmp_path.glob("*.done") for line in lines_of(path)) == list(
        range(300)
    )


def test_an_error_in_a_users_source_is_named(shared, tmp_path):
    def feed():
        yield 1 / 0

    flow = streaming(tmp_path, restart=FixedDelay(1, delay=0))
    flow.source(feed, name="feed").sink(print)
    with shared.client() as client, pytest.raises(JobFailed, match=r"operator feed .*ZeroDivisionError"):
        flow.run(client)


def test_kafka_is_written_and_counted_through_a_savepoint(shared, tmp_path):
    mock = Producer({"test.mock.num.brokers": 1, "log_level": 3})
    (broker,) = mock.list_topics("words", timeout=30).brokers.values()
    brokers, savepoint, client = f"{broker.host}:{broker.port}", None, shared.client()
    for parallelism, total in ((2, 100), (3, 200)):
        writing = Flow("write", parallelism=1)
        writing.from_iterable(range(100)).write_kafka(
            "words", brokers=brokers, key=str, value=lambda n: [n % 5]
        )
        writing.run(client)

        flow = streaming(tmp_path, parallelism=parallelism, restore_from=savepoint)
        records = flow.read_kafka("words", brokers=brokers, group="counts", start="earliest", name="words")
        counts = records.key_by(lambda record: json.loads(record.value)[0]).count(name="counts")
        counts.write_jsonl(tmp_path / "out", name="out")
        job = client.submit(flow)
        stream_until(job, lambda _, total=total: len(committed(tmp_path / "out")) >= total, "the counts")
        savepoint = job.savepoint(tmp_path / "savepoints", stop=True)

    assert sorted(committed(tmp_path / "out")) == [(key, n) for key in range(5) for n in range(1, 41)]


def test_the_manuals_examples_run(tmp_path):
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "connectors.md").read_text(), re.DOTALL):
        environment = clean_environment(SLOTYARD_HOME=tmp_path / "home")
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True, timeout=100)

    squares = [int(line) for part in tmp_path.glob("squares/*") for line in lines_of(part)]
    assert sorted(squares) == [number * number for number in range(100)]
    words = sqlite3.connect(tmp_path / "words.db").execute("SELECT word FROM words WHERE committed")
    assert sorted(words) == [("be",), ("to",)]
