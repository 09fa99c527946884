"""Checks the arguments of a flow's sources and sinks, and makes what runs them in its mode."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Final, TypeVar, cast, get_args

from slotyard.durations import parse_duration
from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.file_stream import FileStream
from slotyard.runner.connectors.kafka import INSTALL, Brokers, KafkaRecord, KafkaSettings, KafkaSink
from slotyard.runner.connectors.kafka_source import KafkaSource, KafkaStart
from slotyard.runner.connectors.rolling import RollingSink
from slotyard.runner.connectors.sequence import SequenceStream
from slotyard.runner.connectors.splits import FileSource
from slotyard.runner.connectors.staging import FileSink
from slotyard.runner.connectors.user_sink import FunctionSink, Sink, UserSink
from slotyard.runner.connectors.user_source import FunctionSource, Source, UserSource
from slotyard.runner.operators.iterable import IterableSource

__all__ = ["KafkaRecord", "KafkaSettings", "KafkaStart", "Sink", "Source"]

T = TypeVar("T")

_FILE_WATCH_SECONDS: Final = 1
_KAFKA_WATCH_SECONDS: Final = 10
_TOPIC: Final = re.compile(r"[A-Za-z0-9._-]{1,249}")
_STREAMING: Final = 'pass mode="streaming" to Flow'
_RESERVED: Final = {
    "bootstrap.servers": "pass it as brokers=",
    "metadata.broker.list": "pass it as brokers=",
    "group.id": "pass it to read_kafka as group=",
    "enable.auto.commit": "offsets are committed after each checkpoint, if there is a group=",
    "enable.partition.eof": "the source needs it, to tell when a partition is idle",
    "transactional.id": "write_kafka delivers at least once, without transactions",
    "on_delivery": "the sink needs it, to tell when a record is lost",
}


def file_source(
    source: FileSource, *, streaming: bool, watch: bool | float | str = False
) -> FileSource | FileStream:
    interval = _interval(watch, _FILE_WATCH_SECONDS)
    if interval is not None and not streaming:
        raise InvalidRequest(f"with watch= a source never ends, so {_STREAMING}")
    return FileStream(source, interval) if streaming else source


def iterable_source(source: IterableSource, *, streaming: bool) -> IterableSource | SequenceStream:
    return SequenceStream(source) if streaming else source


def file_sink(sink: FileSink, *, streaming: bool) -> FileSink | RollingSink:
    return RollingSink(sink) if streaming else sink


def refuse_own_output(codes: Sequence[object]) -> None:
    """A stream lists its files again at each restart, and `overwrite` deletes parts at the start."""
    sources = [code for code in codes if isinstance(code, FileStream)]
    for sink in (code for code in codes if isinstance(code, RollingSink)):
        parts = sink.likely_parts()
        for stream in sources:
            if any(map(stream.source.would_read, parts)):
                raise InvalidRequest(
                    f"the flow reads {stream.label}, which takes in its own output in {sink.label}; "
                    "write to a directory outside its input"
                )


def user_source(source: Source[T] | Callable[[], Iterable[T]]) -> UserSource:
    if isinstance(source, Source):
        if source.watch is not None and (type(source.watch) not in (int, float) or not source.watch > 0):
            raise InvalidRequest(f"a Source's watch must be None or seconds above zero, not {source.watch!r}")
        return UserSource(source, type(source).__name__)
    if isinstance(source, Iterable):
        raise TypeError("source needs a function that yields records, not called yet; or use from_iterable")
    _check_function(source, "source", Source)
    return UserSource(FunctionSource(source), _name(source))


def user_sink(sink: Sink[T] | Callable[[T], object]) -> UserSink:
    if isinstance(sink, Sink):
        return UserSink(cast("Sink[object]", sink), type(sink).__name__)
    _check_function(sink, "sink", Sink)
    if inspect.isgeneratorfunction(sink):
        raise TypeError(
            f"{_name(sink)} yields, so calling it would write nothing; give sink a plain function"
        )
    return UserSink(cast("Sink[object]", FunctionSink(sink)), _name(sink))


def kafka_source(
    topics: str | Sequence[str],
    *,
    streaming: bool,
    brokers: str,
    group: str | None = None,
    start: KafkaStart = "committed",
    watch: bool | float | str = True,
    settings: KafkaSettings | None = None,
) -> KafkaSource:
    if not streaming:
        raise InvalidRequest(f"read_kafka needs checkpoints for its offsets, so {_STREAMING}")
    names = list(topics) if isinstance(topics, Iterable) and not isinstance(topics, str | bytes) else [topics]
    if not names:
        raise InvalidRequest("the list of topics is empty: name at least one")
    if start not in get_args(KafkaStart):
        raise InvalidRequest(f"start={start!r} is unknown: choose from {', '.join(get_args(KafkaStart))}")
    if group is not None and (not isinstance(group, str) or not group):
        raise InvalidRequest(f"group={group!r} must be a consumer group's name, or None")
    interval = _interval(watch, _KAFKA_WATCH_SECONDS)
    return KafkaSource(_brokers(brokers, settings), sorted(set(map(_topic, names))), group, start, interval)


def kafka_sink(
    topic: str,
    *,
    brokers: str,
    key: Callable[[T], object] | None = None,
    value: Callable[[T], object] | None = None,
    settings: KafkaSettings | None = None,
) -> UserSink:
    for option, function in (("key", key), ("value", value)):
        if function is not None and not callable(function):
            raise TypeError(f"{option} must be a function of the record, not {type(function).__name__}")
    functions = cast("list[Callable[[object], object] | None]", [key, value])
    return UserSink(KafkaSink(_brokers(brokers, settings), _topic(topic), *functions), topic)


def _interval(watch: bool | float | str, default: float) -> float | None:
    if isinstance(watch, bool):
        return default if watch else None
    if not (seconds := parse_duration(watch, "watch")):
        raise InvalidRequest("watch must be above zero; pass watch=False to read only what is there")
    return seconds


def _name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _check_function(function: object, method: str, base: type) -> None:
    if isinstance(function, type) and issubclass(function, base):
        raise TypeError(f"{method} needs an instance, as in {function.__name__}(), not the class")
    if not callable(function):
        raise TypeError(f"{method} needs a function or a slotyard.{base.__name__}, not {_name(function)}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{_name(function)} is async, and nothing would await it; give {method} a plain one")


def _topic(topic: object) -> str:
    if not isinstance(topic, str) or not _TOPIC.fullmatch(topic):
        raise InvalidRequest(
            f"{topic!r:.100} is not a topic's name, which has letters, digits, '.', '_' and '-'"
        )
    return topic


def _brokers(brokers: str, settings: KafkaSettings | None) -> Brokers:
    if find_spec("confluent_kafka") is None:
        raise InvalidRequest(f"Kafka needs confluent-kafka: {INSTALL}")
    if not isinstance(brokers, str) or not brokers.strip():
        raise InvalidRequest(f'brokers={brokers!r:.100} must be like "kafka1:9092,kafka2:9092"')
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise InvalidRequest('settings must map librdkafka\'s names to values, as in {"linger.ms": 20}')
    for name in settings.keys() & _RESERVED:
        raise InvalidRequest(f"settings cannot have {name}: {_RESERVED[name]}")
    return Brokers(brokers, settings)
