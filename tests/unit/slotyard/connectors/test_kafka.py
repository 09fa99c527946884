"""The Kafka source and sink, against librdkafka's mock cluster, which speaks the protocol over TCP."""

import os
import random
import socket
from contextlib import closing

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from slotyard.errors import InvalidRequest
from slotyard.flow import connectors
from slotyard.flow.connectors import kafka_sink, kafka_source
from slotyard.runner.connectors import kafka_source as reading
from slotyard.runner.connectors.kafka import Brokers
from slotyard.runner.program import OperatorFailed
from tests.readers import drain
from tests.support import until

pytestmark = pytest.mark.slow

QUICK = {"fetch.wait.max.ms": 10}


class Topic:
    """The mock makes it, with four partitions, when it is first named."""

    def __init__(self):
        self.name = f"topic-{os.urandom(4).hex()}"
        self.producer = Producer({"test.mock.num.brokers": 1, "log_level": 3})
        (broker,) = self.producer.list_topics(self.name, timeout=30).brokers.values()
        self.brokers = f"{broker.host}:{broker.port}"

    def send(self, numbers):
        for number in numbers:
            self.producer.produce(self.name, str(number), partition=number % 4)
        assert self.producer.flush(30) == 0

    def source(self, settings=QUICK, **options):
        return kafka_source(self.name, streaming=True, brokers=self.brokers, settings=settings, **options)

    def reader(self, *restored, **options):
        return closing(self.source(**options).open_reader(0, 1, restored, None))


@pytest.fixture
def topic():
    return Topic()


def take(reader, count):
    records = []
    until(lambda: records.extend(drain(reader)) or len(records) >= count)
    return records


def numbers(records):
    return sorted(int(record.value) for record in records)


def test_each_record_is_read_once_at_any_parallelism(topic):
    topic.send(range(200))
    rng, state, read = random.Random(1), [], []
    for width in (2, 5, 1, 3):
        readers = [topic.source(watch=False).open_reader(index, width, state, None) for index in range(width)]
        topic.send([1000])  # It came after the job began.
        for reader in readers:
            while not reader.ended and (width == 3 or rng.random() < 0.7):
                polled = until(lambda reader=reader: reader.poll(rng.randint(1, 9)))
                for at, record in enumerate(polled.records):
                    assert polled.locate(at) == f"{topic.name}[{record.partition}] offset {record.offset}"
                read += polled.records
        state = [reader.snapshot(1) for reader in readers]
        for reader in readers:
            reader.close()

    assert numbers(read) == list(range(200))


def test_the_group_gets_the_offsets_of_completed_checkpoints(topic):
    topic.send(range(8))
    with topic.reader(group="g") as reader:
        take(reader, 8)
        reader.snapshot(1)
        topic.send(range(8, 12))
        take(reader, 4)
        reader.snapshot(2)
        reader.completed(1)

    with closing(Consumer({"bootstrap.servers": topic.brokers, "group.id": "g"})) as consumer:
        committed = consumer.committed([TopicPartition(topic.name, n) for n in range(4)], timeout=30)
    assert [each.offset for each in committed] == [2, 2, 2, 2]
    with topic.reader(group="g") as reader:
        assert numbers(take(reader, 4)) == [8, 9, 10, 11]
    with topic.reader(group="g", start="earliest") as reader:
        assert numbers(take(reader, 12)) == list(range(12))


def test_latest_is_fixed_at_the_start_and_lag_and_idleness_are_told(topic):
    topic.send(range(8))
    with topic.reader(start="latest") as reader:
        state = reader.snapshot(1)
    topic.send(range(8, 20))

    with topic.reader(state, start="latest") as reader:
        first = until(lambda: reader.poll(1)).records
        until(lambda: reader.lag() == 11)
        assert numbers(first + take(reader, 11)) == list(range(8, 20))
        until(lambda: not drain(reader) and len(reader.idle()) == 4)
        assert reader.lag() == 0


def test_a_new_partition_is_read_from_its_beginning(topic, monkeypatch):
    # The mock cannot add partitions, so two are kept out of its answers at first.
    real = Brokers.partitions
    monkeypatch.setattr(Brokers, "partitions", lambda *arguments: real(*arguments)[:2])
    topic.send(range(8))
    with topic.reader(start="latest", watch=0.05) as reader:
        state = reader.snapshot(1)
        monkeypatch.setattr(Brokers, "partitions", real)
        assert numbers(take(reader, 4)) == [2, 3, 6, 7]
    with topic.reader(state, start="latest") as reader:
        assert numbers(take(reader, 4)) == [2, 3, 6, 7]


def test_an_offset_that_the_brokers_lack_is_an_error(topic):
    topic.send(range(8))
    with topic.reader() as reader:
        take(reader, 8)
        state = reader.snapshot(1)
    emptied = Topic()
    emptied.name = topic.name
    emptied.send(range(4))

    with emptied.reader(state) as reader, pytest.raises(OperatorFailed, match="go on without them"):
        take(reader, 1)
    with emptied.reader(state, settings={**QUICK, "auto.offset.reset": "earliest"}) as reader:
        assert numbers(take(reader, 4)) == [0, 1, 2, 3]


def test_a_checkpoint_waits_for_what_was_written(topic):
    settings = {"queue.buffering.max.messages": 2}
    sink = kafka_sink(topic.name, brokers=topic.brokers, key=lambda _: "k", settings=settings)
    read = connectors.KafkaRecord(None, b"copy", "other", 0, 0, None, (("h", b"1"),))
    with closing(sink.open_writer(0, 1, [], None)) as writer:
        writer.write([b"\xff", "é", {"a": (1, 2)}, None, read])
        writer.snapshot(1)

    with topic.reader() as reader:
        records = take(reader, 5)
    assert [record.value for record in records] == [b"\xff", "é".encode(), b'{"a":[1,2]}', None, b"copy"]
    assert (records[-1].key, records[-1].headers) == (b"k", (("h", b"1"),))


def test_a_record_that_is_not_delivered_fails_the_checkpoint(topic):
    sink = kafka_sink(topic.name, brokers=topic.brokers, settings={"delivery.timeout.ms": 200})
    with closing(sink.open_writer(0, 1, [], None)) as writer:
        del topic.producer  # The mock goes with it.
        with pytest.raises(OperatorFailed, match="did not take a record"):
            writer.write(["a"])
            writer.snapshot(1)


def test_mistakes_are_named(topic, monkeypatch):
    with pytest.raises(OperatorFailed, match=r'No such configuration property: "lingr\.ms"'):
        topic.source(settings={"lingr.ms": 1}).check()
    with pytest.raises(InvalidRequest, match="as group="):
        topic.source(settings={"group.id": "g"})
    with pytest.raises(InvalidRequest, match="choose from committed"):
        topic.source(start="first")
    monkeypatch.setattr(reading, "REQUEST_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        topic.brokers = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(OperatorFailed, match=r"cannot use Kafka at .*Connection refused"):
            topic.source().check()
    monkeypatch.setattr(connectors, "find_spec", lambda name: None)
    with pytest.raises(InvalidRequest, match=r"slotyard\[kafka\]"):
        topic.source()
