"""Reads Kafka partitions from the offsets in a checkpoint. It joins no group, and only reports to one."""

import sys
import threading
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Final, Literal, cast

import msgspec

from slotyard.runner.connectors.kafka import REQUEST_SECONDS, Brokers, KafkaRecord
from slotyard.runner.connectors.streaming import Polled, decode_states
from slotyard.runner.program import OperatorFailed, Setting

if TYPE_CHECKING:
    from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

KafkaStart = Literal["committed", "earliest", "latest"]

_BEGINNING: Final = -2
_FETCH: Final = 4096
_DISCOVERY_SECONDS: Final = 2


class _Partition(msgspec.Struct, array_like=True):
    topic: str
    number: int
    offset: int
    """Of its next record, or `_BEGINNING`."""
    stop: int | None = None

    @property
    def name(self) -> str:
        return f"{self.topic}[{self.number}]"

    @property
    def ended(self) -> bool:
        return self.stop is not None and self.offset >= self.stop


class _Offsets(msgspec.Struct, tag="kafka"):
    topics: list[str]
    partitions: list[_Partition]


@dataclass(frozen=True, slots=True)
class KafkaSource:
    brokers: Brokers
    topics: list[str]
    group: str | None
    start: KafkaStart
    watch: float | None
    """Seconds between looks for new partitions. With none, it ends at the records that were there."""

    @property
    def label(self) -> str:
        return ", ".join(self.topics)

    def check(self) -> None:
        with closing(self.connect()) as consumer, self.brokers.reporting(consumer):
            for topic in self.topics:
                self.brokers.partitions(consumer, topic, REQUEST_SECONDS)

    def open_reader(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> "KafkaReader":
        saved = decode_states(restored, _Offsets, self.label)
        with ExitStack() as failing:
            consumer = failing.enter_context(closing(self.connect()))
            with self.brokers.reporting(consumer):
                reader = KafkaReader(self, consumer, index, parallelism, saved)
            failing.pop_all()
        return reader

    def connect(self) -> "Consumer":
        # By Kafka's own default, records that retention has deleted would be skipped in silence.
        defaults = {"auto.offset.reset": "error", "queued.max.messages.kbytes": 16 * 1024, "on_commit": _warn}
        # A full queue otherwise stops fetching for a whole second.
        configuration = self.brokers.configuration({**defaults, "fetch.queue.backoff.ms": 10})
        configuration |= {"enable.auto.commit": False, "enable.partition.eof": True}
        from confluent_kafka import Consumer

        with self.brokers.reporting():
            return Consumer({**configuration, "group.id": self.group or "slotyard"})


class KafkaReader:
    def __init__(
        self, source: KafkaSource, consumer: "Consumer", index: int, parallelism: int, saved: list[_Offsets]
    ) -> None:
        self._source = source
        self._consumer = consumer
        self._index = index
        self._parallelism = parallelism
        self._partitions: dict[tuple[str, int], _Partition] = {}
        self._open: set[str] = set()
        self._caught_up: set[str] = set()
        self._fetched: deque[tuple[_Partition, list[Message]]] = deque()
        self._taken: dict[int, list[TopicPartition]] = {}
        self._listed = self._list(REQUEST_SECONDS)
        restored = {(each.topic, each.number): each for offsets in saved for each in offsets.partitions}
        begun = {topic for offsets in saved for topic in offsets.topics}
        for topic, number in self._listed:
            if (topic, number) not in restored:
                self._add(self._place(topic, number, topic in begun))
        # Listed or not: a broker's metadata can be behind, and an offset must outlast that.
        for (topic, number), partition in restored.items():
            if topic in source.topics and self._owns(topic, number):
                self._add(partition)
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="kafka-partitions", daemon=True)
        self._watcher.start()

    @property
    def ended(self) -> bool:
        return self._source.watch is None and not self._open

    def poll(self, most: int) -> Polled | None:
        if not self._fetched:
            with self._source.brokers.reporting():
                self._fetch()
            if not self._fetched:
                return None
        partition, messages = self._fetched[0]
        records = self._records(partition, messages[:most])
        del messages[:most]
        if not messages:
            self._fetched.popleft()
        if partition.ended and partition.name in self._open:
            self._open.remove(partition.name)
            self._consumer.pause([_address(partition)])
        return Polled(partition.name, list(records), partial(_locate, partition.name, records))

    def splits(self) -> Collection[str]:
        return self._open

    def idle(self) -> Collection[str]:
        return self._caught_up & self._open

    def lag(self) -> int | None:
        total = 0
        for partition in self._partitions.values():
            low, high = self._consumer.get_watermark_offsets(_address(partition), cached=True)
            if (high := high if partition.stop is None else partition.stop) < 0:
                return None
            total += max(high - max(partition.offset, low, 0), 0)
        return total

    def snapshot(self, checkpoint: int) -> bytes:
        partitions = list(self._partitions.values())
        self._taken[checkpoint] = [_address(each) for each in partitions if each.offset >= 0]
        return msgspec.msgpack.encode(_Offsets(self._source.topics, partitions))

    def completed(self, checkpoint: int) -> None:
        if (offsets := self._taken.get(checkpoint)) and self._source.group:
            with self._source.brokers.reporting():
                self._consumer.commit(offsets=offsets, asynchronous=True)
        self._taken = {later: each for later, each in self._taken.items() if later > checkpoint}

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._consumer.close()

    def _owns(self, topic: str, number: int) -> bool:
        return (zlib.crc32(topic.encode()) + number) % self._parallelism == self._index

    def _list(self, seconds: float) -> list[tuple[str, int]]:
        return [
            (topic, number)
            for topic in self._source.topics
            for number in self._source.brokers.partitions(self._consumer, topic, seconds)
            if self._owns(topic, number)
        ]

    def _watch(self) -> None:
        from confluent_kafka import KafkaException

        while self._source.watch is not None and not self._closed.wait(self._source.watch):
            # The client reconnects by itself, and fetching reports whatever it cannot get over.
            with suppress(KafkaException, OperatorFailed):
                self._listed = self._list(_DISCOVERY_SECONDS)

    def _place(self, topic: str, number: int, is_new: bool) -> _Partition:
        """A partition that has been added to a topic is read from its beginning."""
        partition, source = _Partition(topic, number, _BEGINNING), self._source
        low, high = self._bounds(partition)
        partition.offset = high if source.start == "latest" and not is_new else low
        if source.start == "committed" and source.group and not is_new:
            (committed,) = self._consumer.committed([_address(partition)], timeout=REQUEST_SECONDS)
            if committed.error is not None:
                raise OperatorFailed(
                    f"cannot get the offsets of group {source.group}: {committed.error.str()}"
                )
            partition.offset = committed.offset if committed.offset >= 0 else low
        return partition

    def _bounds(self, partition: _Partition) -> tuple[int, int]:
        if not (bounds := self._consumer.get_watermark_offsets(_address(partition), timeout=REQUEST_SECONDS)):
            raise OperatorFailed(f"Kafka did not give the offsets of {partition.name} in {REQUEST_SECONDS} s")
        return bounds

    def _add(self, partition: _Partition) -> None:
        if self._source.watch is not None:
            partition.stop = None
        elif partition.stop is None:
            partition.stop = self._bounds(partition)[1]
        self._partitions[partition.topic, partition.number] = partition
        if not partition.ended:
            self._open.add(partition.name)
            self._consumer.incremental_assign([_address(partition)])

    def _fetch(self) -> None:
        for topic, number in self._listed:
            if (topic, number) not in self._partitions:
                self._add(_Partition(topic, number, _BEGINNING))
        groups: dict[tuple[str | None, int | None], list[Message]] = {}
        for message in self._consumer.consume(_FETCH, timeout=0):
            groups.setdefault((message.topic(), message.partition()), []).append(message)
        for key, messages in groups.items():
            if partition := self._partitions.get(cast("tuple[str, int]", key)):
                self._fetched.append((partition, messages))
            else:
                for error in filter(None, (message.error() for message in messages)):
                    self._fail(self._source.label, error)

    def _records(self, partition: _Partition, messages: "list[Message]") -> list[KafkaRecord]:
        from confluent_kafka import KafkaError

        records, stop = [], sys.maxsize if partition.stop is None else partition.stop
        for message in messages:
            offset = cast(int, message.offset())
            if (error := message.error()) is None:
                if offset < stop:
                    records.append(_record(partition, offset, message))
                offset += 1
            elif error.code() != KafkaError._PARTITION_EOF:
                self._fail(f"{partition.name} from offset {partition.offset}", error)
                continue
            # The end of a partition lies beyond its last record if a transaction's marker follows that.
            partition.offset = min(offset, stop)
        (self._caught_up.discard if error is None else self._caught_up.add)(partition.name)
        return records

    def _fail(self, what: str, error: "KafkaError") -> None:
        from confluent_kafka import KafkaError

        if error.retriable():
            return
        way_out = "check the topic, and settings="
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            way_out = (
                'if those records are gone, go on without them: settings={"auto.offset.reset": "earliest"}'
            )
        raise OperatorFailed(
            f"cannot read {what} at {self._source.brokers.address}: {error.str()}\n{way_out}"
        )


def _record(partition: _Partition, offset: int, message: "Message") -> KafkaRecord:
    kind, milliseconds = message.timestamp()
    headers = cast("list[tuple[str, bytes | None]] | None", message.headers())
    timestamp = milliseconds / 1000 if kind else None
    return KafkaRecord(
        message.key(),
        message.value(),
        partition.topic,
        partition.number,
        offset,
        timestamp,
        tuple(headers or ()),
    )


def _address(partition: _Partition) -> "TopicPartition":
    from confluent_kafka import TopicPartition

    return TopicPartition(partition.topic, partition.number, partition.offset)


def _locate(name: str, records: list[KafkaRecord], index: int) -> str:
    return f"{name} offset {records[index].offset}"


def _warn(error: "KafkaError | None", partitions: "list[TopicPartition]") -> None:
    """The checkpoint has the offsets that count, so the job goes on."""
    if error := error or next((each.error for each in partitions if each.error), None):
        print(f"warning: Kafka did not take the group's offsets: {error.str()}", file=sys.stderr)
