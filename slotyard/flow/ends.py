"""What all streams share, and the sinks that end one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from slotyard.errors import InvalidRequest
from slotyard.flow.connectors import KafkaSettings, Sink, file_sink, kafka_sink, user_sink
from slotyard.flow.graph import Link, Node, Route, checked_name, checked_parallelism
from slotyard.options import PathLike
from slotyard.runner.connectors.csv_files import CsvSink
from slotyard.runner.connectors.jsonl import JsonlSink
from slotyard.runner.connectors.parquet import ParquetSink
from slotyard.runner.connectors.staging import Compression, FileSink
from slotyard.runner.connectors.text import TextSink
from slotyard.runner.operators.outputs import Collect
from slotyard.runner.operators.plan import Role
from slotyard.runner.stateful.guarded import BAD

if TYPE_CHECKING:
    import pyarrow

    from slotyard.client import Client
    from slotyard.flow.pipeline import Pipeline

T = TypeVar("T")


class Records:
    """Where some records come from, and how they are to reach the next operator."""

    def __init__(self, pipeline: Pipeline, links: Sequence[Link], parallelism: int = 0) -> None:
        self._pipeline = pipeline
        self._links = links
        self._parallelism = parallelism
        """The next operator's, unless that has its own."""

    def _node(self, kind: str, role: Role, code: object, name: str | None, parallelism: int | None) -> Node:
        width = checked_parallelism(parallelism) or self._parallelism or self._pipeline.parallelism
        node = Node(kind, role, code, checked_name(name), width, self._links, sides=[BAD])
        node.timed = have_times(self._links)
        return self._pipeline.add(node)

    def _side(self, side: str, method: str, what: str) -> list[Link]:
        self._pipeline.require_streaming(method)
        if any(link.side or side not in link.node.sides for link in self._links):
            raise InvalidRequest(f"call {method} on the stream that comes straight from {what}")
        nodes = [link.node for link in self._links]
        nodes += [node.inputs[0].node for node in nodes if node.kind == "event_time"]
        return [Link(node, side=side) for node in dict.fromkeys(nodes)]

    def _links_of(self, other: Records, kind: str) -> Sequence[Link]:
        if other._pipeline is not self._pipeline:
            raise InvalidRequest(f"{kind} got streams of two flows; make both from the same Flow")
        return other._links


class Writable(Records, Generic[T]):
    """The half of a Stream that has its sinks."""

    def collect(self, client: Client | None = None) -> list[T]:
        """Returns this stream's records. It also runs and commits the flow's sinks that have not yet run.

        The records are in the order of the input, unless a shuffle or a union lies between.
        """
        collector = self._sink("collect", Role.OPERATOR, Collect, None, None)
        return cast("list[T]", self._pipeline.collect(collector, client))

    def write_text(
        self,
        directory: PathLike,
        *,
        overwrite: bool = False,
        compression: Compression = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A line for each record."""
        sink = TextSink(self._pipeline.output(directory), overwrite=overwrite, compression=compression)
        self._write("write_text", sink, name, parallelism)

    def write_jsonl(
        self,
        directory: PathLike,
        *,
        overwrite: bool = False,
        compression: Compression = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A line of JSON for each record. Tuples become arrays."""
        sink = JsonlSink(self._pipeline.output(directory), overwrite=overwrite, compression=compression)
        self._write("write_jsonl", sink, name, parallelism)

    def write_csv(
        self,
        directory: PathLike,
        *,
        columns: Sequence[str] | None = None,
        header: bool = True,
        delimiter: str = ",",
        overwrite: bool = False,
        compression: Compression = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A row for each record."""
        sink = CsvSink(
            self._pipeline.output(directory),
            columns=columns,
            header=header,
            delimiter=delimiter,
            overwrite=overwrite,
            compression=compression,
        )
        self._write("write_csv", sink, name, parallelism)

    def write_parquet(
        self,
        directory: PathLike,
        *,
        columns: Sequence[str] | None = None,
        schema: pyarrow.Schema | None = None,
        overwrite: bool = False,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A row for each record."""
        sink = ParquetSink(
            self._pipeline.output(directory), columns=columns, schema=schema, overwrite=overwrite
        )
        self._write("write_parquet", sink, name, parallelism)

    def write_kafka(
        self,
        topic: str,
        *,
        brokers: str,
        key: Callable[[T], object] | None = None,
        value: Callable[[T], object] | None = None,
        settings: KafkaSettings | None = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A message for each record, at least once."""
        sink = kafka_sink(topic, brokers=brokers, key=key, value=value, settings=settings)
        self._end("write_kafka", sink, sink.label, name, parallelism)

    def sink(
        self,
        sink: Sink[T] | Callable[[T], object],
        *,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """Gives the records to a Sink of your own, or calls a function with each."""
        code = user_sink(sink)
        self._end("sink", code, code.label, name, parallelism)

    def _sink(self, kind: str, role: Role, code: object, name: str | None, parallelism: int | None) -> Node:
        """It stays with the operator that feeds it, and so keeps that one's order."""
        stays = all(link.route is Route.FORWARD for link in self._links)
        default = self._links[0].node.parallelism if stays else self._pipeline.parallelism
        width = checked_parallelism(parallelism) or self._parallelism or default
        return Node(kind, role, code, checked_name(name), width, self._links, state=kind)

    def _write(self, kind: str, sink: FileSink, name: str | None, parallelism: int | None) -> None:
        self._end(kind, file_sink(sink, streaming=self._pipeline.is_streaming), sink.label, name, parallelism)

    def _end(self, kind: str, code: object, label: str, name: str | None, parallelism: int | None) -> None:
        node = self._sink(kind, Role.SINK, code, name, parallelism)
        node.detail = label
        self._pipeline.sinks.append(node)


def have_times(links: Sequence[Link]) -> bool:
    return all(link.node.timed and link.side != BAD for link in links)
