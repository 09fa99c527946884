"""What a Flow and its streams share: its settings and sinks, and the way to a cluster."""

import glob
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

from slotyard import processes
from slotyard.calls.interpreter import describe_interpreter
from slotyard.client import Client, Job, session_of
from slotyard.errors import InvalidRequest, Refused, SlotyardError
from slotyard.flow.connectors import refuse_own_output
from slotyard.flow.graph import Graph, Node
from slotyard.flow.packing import Package, add_graph
from slotyard.flow.streaming import Streaming
from slotyard.local_cluster import client_or_temporary
from slotyard.options import Options, add_submitter
from slotyard.runner.connectors.listing import PathName, Paths, checked_path
from slotyard.runner.operators.outputs import read_collected
from slotyard.runner.stateful.guarded import BAD, LATE
from slotyard.status import JobStatus
from slotyard.wire.checks import check_spec
from slotyard.wire.session import Session
from slotyard.wire.v1 import jobs_pb2 as pb

_CLEAN_UP_SECONDS: Final = 10


class Submission(NamedTuple):
    spec: pb.JobSpec
    package: Package
    upload: Path | None
    graph: Graph

    def send(self, session: Session) -> pb.SubmitJobResponse:
        for data in self.package.blobs.values():
            session.put_bytes(0, data)
        return session.submit(self.spec, self.upload)


@dataclass(slots=True)
class Pipeline:
    template: pb.JobSpec
    """Its one vertex describes the slots."""
    options: Options
    parallelism: int
    pipelined: bool
    chaining: bool
    budget: int
    hooks: Mapping[str, object]
    streaming: Streaming | None
    nodes: list[Node] = field(default_factory=list)
    sinks: list[Node] = field(default_factory=list)
    written: set[Node] = field(default_factory=set)
    """The sinks that a job has been given, and is not known to have failed."""

    @property
    def is_streaming(self) -> bool:
        return self.streaming is not None

    @property
    def skips(self) -> bool:
        """Whether bad records are skipped."""
        return self.streaming is not None and self.streaming.skips

    def require_streaming(self, what: str, otherwise: str = "") -> None:
        if not self.streaming:
            raise InvalidRequest(
                f'{what} needs Flow(mode="streaming"), which also runs on input that ends{otherwise}'
            )

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def output(self, directory: PathName) -> PathName:
        """Relative paths start at `cwd`, if the flow has one, as they do in its functions."""
        cwd = self.options.get("cwd")
        return os.path.join(os.path.expanduser(cwd), checked_path(directory)) if cwd else directory

    def inputs(self, paths: Paths) -> Paths:
        if not (cwd := self.options.get("cwd")):
            return paths
        listed = paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
        joined = [os.path.join(glob.escape(os.path.expanduser(cwd)), checked_path(path)) for path in listed]
        return sorted(joined) if isinstance(paths, set | frozenset) else joined

    def graph(self, sinks: Sequence[Node]) -> Graph:
        if not sinks:
            raise InvalidRequest(
                "the flow has no sink, so it would do nothing; end a stream with write_text, write_jsonl, "
                "write_csv, write_parquet, write_kafka or sink, or call its collect()"
            )
        graph = Graph(sinks, self.chaining)
        refuse_own_output([node.code for node in graph.names])
        return graph

    def spec(self, graph: Graph) -> tuple[pb.JobSpec, Path | None]:
        """With no code yet. Also the directory to upload, if any."""
        spec = pb.JobSpec()
        spec.CopyFrom(self.template)
        upload = add_submitter(spec, self.options)
        describe_interpreter(spec.vertices[0], self.options)
        spec.dataflow.slot.CopyFrom(spec.vertices.pop())
        add_graph(spec, graph, self.pipelined)
        check_spec(spec)
        if self.streaming:
            self.streaming.check_width(_widest(spec))
        return spec, upload

    def submission(self, sinks: Sequence[Node]) -> Submission:
        graph = self.graph(sinks)
        spec, upload = self.spec(graph)
        package = Package(graph, self.hooks, self.budget, self.streaming)
        spec.dataflow.code = package.code
        spec.dataflow.blobs.extend(package.blobs)
        return Submission(spec, package, upload, graph)

    def submit(self, session: Session) -> Job:
        answer = self.submission(self.sinks).send(session)
        self.written.update(self.sinks)
        return Job(session, answer.id)

    def run(self, client: Client | None) -> JobStatus:
        submission = self.submission(self.sinks)
        with _session(client, submission.spec) as session:
            status = _await(session, submission.send(session))
        self.written.update(self.sinks)
        self._warn_of_dropped(submission.graph, status)
        return status

    def collect(self, collector: Node, client: Client | None) -> list[object]:
        pending = [sink for sink in self.sinks if sink not in self.written]
        submission = self.submission([*pending, collector])
        with _session(client, submission.spec) as session:
            answer = submission.send(session)
            if answer.existing:
                raise Refused(
                    f"job {answer.id} already has the key {submission.spec.key!r}, and what a job collected "
                    "is read only once"
                )
            self._warn_of_dropped(submission.graph, _await(session, answer))
            self.written.update(pending)
            return read_collected(_collected(session, answer.id))

    def _warn_of_dropped(self, graph: Graph, status: JobStatus) -> None:
        """The counts include records that were diverted, which a flow that reads them all has not lost."""
        if not (stream := status.stream):
            return
        read = {(link.node, link.side) for node in graph.names for link in node.inputs}
        drops_late = any(LATE in node.sides and (node, LATE) not in read for node in graph.names)
        for side, count, drops in (
            (LATE, stream.late_records, drops_late),
            (BAD, stream.bad_records, self.skips),
        ):
            if count and drops:
                records = f"{count:,} {side} record{'s' if count > 1 else ''}"
                is_read = any(each == side for _, each in read)
                what = f"dropped {records}; {side}_records() would keep such records"
                if is_read:
                    what = f"had {records}, and dropped any that no {side}_records() stream covers"
                print(f"slotyard: job {status.id} finished, but {what}", file=sys.stderr, flush=True)


@contextmanager
def _session(client: Client | None, spec: pb.JobSpec) -> Iterator[Session]:
    if client is not None and not isinstance(client, Client):
        raise TypeError(f"client must be a Client, not {type(client).__name__}")
    with ExitStack() as owned:
        if client is None:
            client, temporary = owned.enter_context(client_or_temporary(slots=_cpus_needed(spec)))
            spec.wait_for_nodes &= not temporary
        yield session_of(client)


def _widest(spec: pb.JobSpec) -> int:
    widths = [vertex.operators.parallelism for vertex in spec.vertices]
    if spec.dataflow.HasField("streaming"):
        widths += [spec.dataflow.slot.throttle, spec.dataflow.min_parallelism]
    return max(widths)


def _cpus_needed(spec: pb.JobSpec) -> int:
    """A temporary cluster has room for the widest region, however few cores the machine has."""
    together = any(edge.pipelined for edge in spec.edges) or spec.strategy == "eager"
    slots = _widest(spec) if together or spec.dataflow.HasField("streaming") else 1
    return max(math.ceil(slots * (spec.dataflow.slot.resources.cpus or 1)), processes.usable_cpus())


def _await(session: Session, answer: pb.SubmitJobResponse) -> JobStatus:
    job = Job(session, answer.id)
    try:
        status = job.wait()
    except KeyboardInterrupt:
        # The wait lets it clean up before a temporary cluster goes. Another Ctrl-C cuts that short.
        with suppress(SlotyardError):
            if not answer.existing:
                job.cancel()
                print(f"slotyard: interrupted, so cancelled job {job.id}", file=sys.stderr, flush=True)
                job.wait(_CLEAN_UP_SECONDS)
        raise
    if status.error:
        print(f"slotyard: job {status.id} finished, but {status.error}", file=sys.stderr, flush=True)
    return status


def _collected(session: Session, job: int) -> Iterator[bytearray]:
    for name in session.call(session.jobs.ListCollected, pb.GetJobRequest(id=job), long=True).blobs:
        yield session.get_blob(job, name)
        with suppress(SlotyardError):  # It goes with the job's history in any case.
            session.delete_blob(job, name)
