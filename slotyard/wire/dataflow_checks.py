"""The rules that only a dataflow's JobSpec must meet."""

from typing import Final

from google.protobuf.duration_pb2 import Duration

from slotyard import limits
from slotyard.blobs import check_blob_name
from slotyard.errors import InvalidRequest
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import seconds_of

_RESERVED: Final = ("prepare", "commit", "clean-up")
_DEFAULT_MAX_PARALLELISM: Final = 128


def check_dataflow(spec: pb.JobSpec) -> None:
    """Its edges are known to join vertices that exist."""
    dataflow = spec.dataflow
    if not dataflow.slot.calls.dataflow:
        raise InvalidRequest("a dataflow's slot must have `calls`, with `calls.dataflow` set")
    if dataflow.slot.ending.no_requeue:
        raise InvalidRequest("a dataflow recomputes what it loses, so it cannot have no-requeue")
    if spec.HasField("max_fails"):
        raise InvalidRequest("a dataflow needs all of its tasks, so it cannot have max-fails; use retries")
    if len(dataflow.code) > limits.INLINE_BYTES:
        raise InvalidRequest(
            f"the dataflow's code takes {len(dataflow.code):,} bytes, and the limit is "
            f"{limits.INLINE_BYTES:,}; upload it as a blob"
        )
    _check_range("the number of a dataflow's blobs", len(dataflow.blobs), limits.DATAFLOW_BLOBS)
    for blob in dataflow.blobs:
        check_blob_name(blob)
    _check_range("bytes_per_task", dataflow.bytes_per_task, limits.AMOUNT)
    for vertex in spec.vertices:
        _check_operators(vertex)
    _check_widths(spec)
    if dataflow.HasField("restart"):
        _check_restart(dataflow.restart)
    if dataflow.HasField("streaming"):
        _check_streaming(dataflow)


def _check_streaming(dataflow: pb.Dataflow) -> None:
    _check_range("parallelism", dataflow.slot.throttle, limits.PARALLELISM)
    for name in ("checkpoint_interval", "checkpoint_timeout"):
        if not 0 <= seconds_of(getattr(dataflow.streaming, name)) <= limits.DURATION_SECONDS:
            raise InvalidRequest(f"{name} must be between zero and ten years")
    _check_range(
        "the size of the checkpoint to resume from", len(dataflow.streaming.resume), limits.INLINE_BYTES
    )


def _check_operators(vertex: pb.Vertex) -> None:
    name = vertex.name or "main"
    if not vertex.HasField("operators"):
        raise InvalidRequest(f"every vertex of a dataflow holds operators, and {name} does not")
    if extra := [field.name for field, _ in vertex.ListFields() if field.name not in ("name", "operators")]:
        raise InvalidRequest(f"vertex {name} sets {extra[0]}, which a dataflow sets only in its `slot`")
    if name in _RESERVED:
        raise InvalidRequest(f"every dataflow has a vertex of its own named {name}; choose another name")
    _check_range(f"the parallelism of {name}", vertex.operators.parallelism, limits.PARALLELISM)


def _check_widths(spec: pb.JobSpec) -> None:
    least, most = spec.dataflow.min_parallelism, spec.dataflow.max_parallelism or _DEFAULT_MAX_PARALLELISM
    _check_range("min_parallelism", least, limits.PARALLELISM)
    _check_range("max_parallelism", most, limits.PARALLELISM)
    if least > most:
        raise InvalidRequest(f"min_parallelism, {least:,}, is above max_parallelism, {most:,}")
    total = sum(vertex.operators.parallelism or most for vertex in spec.vertices)
    if total > limits.DATAFLOW_TASKS:
        raise InvalidRequest(
            f"the dataflow may have {total:,} tasks, and the limit is {limits.DATAFLOW_TASKS:,}; "
            "lower its parallelism"
        )
    for edge in spec.edges:
        producer, consumer = spec.vertices[edge.producer], spec.vertices[edge.consumer]
        widths = producer.operators.parallelism, consumer.operators.parallelism
        if edge.pattern == pb.Edge.PATTERN_POINTWISE and widths[0] != widths[1]:
            raise InvalidRequest(
                f"a pointwise edge joins equal parallelisms, but {producer.name} has {widths[0]} and "
                f"{consumer.name} has {widths[1]}; make them equal, or make the edge all-to-all"
            )


def _check_restart(restart: pb.Restart) -> None:
    match restart.WhichOneof("strategy"):
        case "fixed_delay":
            _check_range("restart: attempts", restart.fixed_delay.attempts, limits.RETRIES)
            _check_delay("delay", restart.fixed_delay.delay, may_be_zero=True)
        case "failure_rate":
            _check_range("restart: max_failures", restart.failure_rate.max_failures, limits.RETRIES)
            _check_delay("interval", restart.failure_rate.interval)
            _check_delay("delay", restart.failure_rate.delay, may_be_zero=True)
        case "exponential_delay":
            _check_exponential(restart.exponential_delay)
        case _:
            raise InvalidRequest("restart names no strategy; set one, or leave restart out")


def _check_exponential(delay: pb.Restart.ExponentialDelay) -> None:
    _check_delay("initial", delay.initial)
    _check_delay("max", delay.max)
    _check_delay("reset", delay.reset)
    if seconds_of(delay.max) < seconds_of(delay.initial):
        raise InvalidRequest("restart: max must be at least the initial delay")
    if not 1 <= delay.multiplier <= limits.MULTIPLIER:
        raise InvalidRequest(
            f"restart: multiplier must be from 1 to {limits.MULTIPLIER:,}, not {delay.multiplier:g}"
        )
    _check_range("restart: jitter", delay.jitter, 1)
    _check_range("restart: attempts", delay.attempts, limits.RETRIES)


def _check_delay(what: str, delay: Duration, may_be_zero: bool = False) -> None:
    seconds = seconds_of(delay)
    if not 0 <= seconds <= limits.DURATION_SECONDS or not (may_be_zero or seconds >= 0.001):
        raise InvalidRequest(
            f"restart: {what} must be between {'zero' if may_be_zero else '1ms'} and ten years"
        )


def _check_range(what: str, value: float, most: int) -> None:
    if not 0 <= value <= most:
        raise InvalidRequest(f"{what} must be from 0 to {most:,}, not {value:,}")
