"""What Kafka's source and sink share, and the sink. confluent-kafka is imported at the last moment."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Final, NamedTuple

from slotyard.runner.connectors.jsonl import encode_line
from slotyard.runner.connectors.listing import this_node
from slotyard.runner.connectors.staging import Unwritable
from slotyard.runner.connectors.user_sink import Sink
from slotyard.runner.program import OperatorFailed

if TYPE_CHECKING:
    from confluent_kafka import Consumer, KafkaError, Message, Producer

KafkaSettings = Mapping[str, object]

INSTALL: Final = "install it with: pip install 'slotyard[kafka]'"
REQUEST_SECONDS: Final = 10
_DELIVERY_MILLISECONDS: Final = 60_000
_QUEUE_KIB: Final = 32 * 1024


class KafkaRecord(NamedTuple):
    """A message, as `read_kafka` yields it."""

    key: bytes | None
    value: bytes | None
    topic: str
    partition: int
    offset: int
    timestamp: float | None
    """Seconds since 1970."""
    headers: tuple[tuple[str, bytes | None], ...]


class Brokers:
    """A Kafka cluster and the user's settings for it, which may hold secrets and so appear in no error."""

    def __init__(self, address: str, settings: KafkaSettings) -> None:
        self.address = address
        self.settings = dict(settings)
        self._last_error = ""

    def configuration(self, defaults: KafkaSettings) -> dict[str, object]:
        if find_spec("confluent_kafka") is None:
            raise OperatorFailed(f"Kafka needs confluent-kafka, which {this_node()} lacks\n{INSTALL}")
        return {"error_cb": self._note, **defaults, **self.settings, "bootstrap.servers": self.address}

    def partitions(self, client: "Consumer | Producer", topic: str, seconds: float) -> list[int]:
        metadata = client.list_topics(topic, timeout=seconds).topics[topic]
        if metadata.error is not None and not metadata.partitions:
            raise OperatorFailed(
                f"cannot use the Kafka topic {topic} at {self.address}: {metadata.error.str()}\n"
                "check its name, create it first, and let this client use it"
            )
        return sorted(metadata.partitions)

    @contextmanager
    def reporting(self, client: "Consumer | Producer | None" = None) -> Iterator[None]:
        from confluent_kafka import KafkaException

        try:
            yield
        except KafkaException as error:
            if client is not None:
                client.poll(0)  # The reason for a failed connection comes only by callback.
            reason = f" ({self._last_error})" if self._last_error else ""
            raise OperatorFailed(
                f"cannot use Kafka at {self.address} from {this_node()}: {error.args[0].str()}{reason}\n"
                "check brokers=, and the names and values in settings="
            ) from None

    def _note(self, error: "KafkaError") -> None:
        if "brokers are down" not in error.str():
            self._last_error = error.str()


class KafkaSink(Sink[object]):
    """A checkpoint waits until the brokers have acknowledged all that came before it."""

    def __init__(
        self,
        brokers: Brokers,
        topic: str,
        key: Callable[[object], object] | None,
        value: Callable[[object], object] | None,
    ) -> None:
        self._brokers = brokers
        self._topic = topic
        self._key = key
        self._value = value
        self._failure = ""

    def open(self, index: int) -> None:
        defaults: dict[str, object] = {"queue.buffering.max.kbytes": _QUEUE_KIB}
        given = self._brokers.settings.keys()
        if given.isdisjoint({"delivery.timeout.ms", "message.timeout.ms"}):
            defaults["delivery.timeout.ms"] = _DELIVERY_MILLISECONDS
        # It keeps a partition's order through retries, and cannot be had with weaker acknowledgements.
        if given.isdisjoint({"acks", "request.required.acks"}):
            defaults["enable.idempotence"] = True
        configuration = self._brokers.configuration(defaults)
        from confluent_kafka import Producer

        with self._brokers.reporting():
            self._producer = Producer({**configuration, "on_delivery": self._delivered})
        with self._brokers.reporting(self._producer):
            self._brokers.partitions(self._producer, self._topic, REQUEST_SECONDS)

    def write(self, records: Sequence[object]) -> None:
        with self._brokers.reporting():
            for record in records:
                self._send(record)
            self._producer.poll(0)
        self._check()

    def prepare(self) -> None:
        with self._brokers.reporting():
            while self._producer.flush(1):
                self._check()
        self._check()

    def close(self) -> None:
        self._producer.purge()
        self._producer.flush(0)
        # Its callbacks refer to this sink, so it would otherwise keep its threads until a collection.
        del self._producer

    def _send(self, record: object) -> None:
        read = record if isinstance(record, KafkaRecord) else None
        key = _encoded(self._key(record) if self._key else read.key if read else None)
        value = _encoded(self._value(record) if self._value else read.value if read else record)
        headers: list[tuple[str, str | bytes | None]] = list(read.headers) if read else []
        while True:
            try:
                return self._producer.produce(self._topic, value, key, headers=headers)
            except BufferError:
                if not len(self._producer):
                    raise OperatorFailed(
                        "a record is larger than Kafka's queue\nraise queue.buffering.max.kbytes in settings="
                    ) from None
                self._producer.poll(0.1)
                self._check()

    def _delivered(self, error: "KafkaError | None", message: "Message") -> None:
        if error is not None:
            self._failure = self._failure or error.str()

    def _check(self) -> None:
        if self._failure:
            raise OperatorFailed(
                f"Kafka at {self._brokers.address} did not take a record for {self._topic}: {self._failure}\n"
                "check the brokers; to wait longer for them, raise delivery.timeout.ms in settings="
            )


def _encoded(value: object) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    try:
        return value.encode() if isinstance(value, str) else encode_line(value)[:-1]
    except Unwritable as error:
        raise OperatorFailed(f"cannot write to Kafka: {error}") from None
