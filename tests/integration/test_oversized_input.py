"""Oversized, deeply nested and malformed messages, on every RPC of a real JobManager."""

import importlib
import pkgutil
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from google.protobuf import message_factory
from google.protobuf.wrappers_pb2 import BytesValue

from slotyard import Command, InvalidRequest, limits
from slotyard.wire import v1
from slotyard.wire.access import read_access
from slotyard.wire.channels import metadata, open_channel, to_error
from slotyard.wire.v1 import jobs_pb2, queues_pb2, shim_pb2
from tests.cluster import Cluster
from tests.support import is_repeated

pytestmark = pytest.mark.slow

INVALID = grpc.StatusCode.INVALID_ARGUMENT
METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in pkgutil.iter_modules(v1.__path__)
    if module.name.endswith("_pb2")
    for service in importlib.import_module(
        f"{v1.__name__}.{module.name}"
    ).DESCRIPTOR.services_by_name.values()
    if service.name != "Data"
    for method in service.methods
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    running = Cluster(tmp_path_factory.mktemp("oversized"))
    try:
        yield running.start()
        running.settle()
    finally:
        running.close()


@contextmanager
def sender(cluster):
    """Sends bytes to a method, and gives the failure, or None."""
    access = read_access(cluster.access)

    def send(path, data, timeout=30):
        try:
            list(channel.stream_stream(path)(iter([data]), metadata=metadata(access), timeout=timeout))
        except grpc.RpcError as failure:
            return failure

    with open_channel(access) as channel:
        yield send


def test_every_rpc_refuses_malformed_and_deeply_nested_messages(target):
    groups_in_groups = b"\xa3\x06" * 15_000 + b"\xa4\x06" * 15_000  # Within every RPC's limit on size.
    with sender(target) as send:
        for path in METHODS:
            for data in (b"\x0a\xff\xff\xff", groups_in_groups):
                failure = send(path, data)
                assert failure.code() is INVALID and "limit of 100 levels" in failure.details(), path


def test_every_rpc_refuses_an_oversized_message_and_names_its_limit(target):
    data = bytes(limits.DAEMON_MESSAGE_BYTES + 1)
    with sender(target) as send:
        for path in METHODS:
            if not path.endswith(("/SubmitJob", "/PutBlob", "/Control")):
                failure = send(path, data)
                assert failure.code() is INVALID and "its limit is" in failure.details(), path
        error = to_error(send("/slotyard.v1.Jobs/SubmitJob", bytes(limits.MESSAGE_BYTES + 1)), "there")
    assert isinstance(error, InvalidRequest) and f"limit of {limits.MESSAGE_BYTES:,}" in str(error)


def swollen(descriptor, depth=3):
    """Messages of that type in which one field, at any depth, is far longer than it has reason to be."""
    make = message_factory.GetMessageClass(descriptor)
    for field in descriptor.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            continue
        if field.message_type:
            inner = list(swollen(field.message_type, depth - 1)) if depth else []
            values = [[each] for each in inner] + [[{}] * 20_000] if is_repeated(field) else inner
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            text = "[" * 200_000 if field.type == field.TYPE_STRING else b"[" * 200_000
            values = [[text], [text[:1]] * 20_000] if is_repeated(field) else [text]
        elif field.type in (field.TYPE_INT64, field.TYPE_UINT64):
            values = [range(50_000)] if is_repeated(field) else [2**63 - 1]
        else:
            values = []
        yield from (make(**{field.name: value}) for value in values)


def test_no_swollen_field_of_any_rpc_is_an_internal_error(target):
    internal = (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL, grpc.StatusCode.RESOURCE_EXHAUSTED)
    with sender(target) as send:
        faults = [
            (path, str(request)[:60], failure.code(), failure.details()[:200])
            for path, method in METHODS.items()
            for request in swollen(method.input_type)
            if (failure := send(path, request.SerializeToString(), timeout=1)) and failure.code() in internal
        ]
    assert not faults
    assert target.jobmanager.process.poll() is None


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
YAML = {
    "nested": ("[" * 1_000_000, "limit of 150 levels"),
    "nested JSON": ('{"a":' * 200_000 + "1" + "}" * 200_000, "limit of 150 levels"),
    "large": ("#" * (limits.YAML_BYTES + 1), "limit of 4,194,304 bytes"),
    "many values": ("[" + "a," * 2_000_000 + "]", "limit of 1,000,000 values"),
    "aliases": (ALIASES, "limit of 1,000,000 values"),
}


@pytest.mark.parametrize("kind", YAML)
def test_yaml_past_a_limit_is_refused_while_others_are_served(target, kind):
    (text, limit), access, client = YAML[kind], read_access(target.access), target.client()
    requests = {
        "/slotyard.v1.Manifests/ApplyManifests": shim_pb2.ApplyManifestsRequest(text=text),
        "/slotyard.v1.Queues/ApplyConfig": queues_pb2.Config(text=text),
    }
    with open_channel(access) as channel:
        for path, request in requests.items():
            call = channel.unary_unary(path).future(
                request.SerializeToString(), metadata=metadata(access), timeout=60
            )
            while not call.done():
                began = time.monotonic()
                client.nodes()
                assert time.monotonic() - began < 5
            assert limit in call.details() if call.exception() else limit.encode() in call.result(), path


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * limits.KIB


def test_a_job_past_a_limit_is_refused_by_the_jobmanager_too(target):
    def job(**fields):
        return jobs_pb2.JobSpec(vertices=[{"command": {"argv": ["true"]}} | fields])

    specs = [
        job(command={"argv": ["x" * 1000] * 5000}),
        job(array={"ranges": [{"first": 0, "last": 2**40}]}),
        job(array={"entries": ["x" * (limits.ENTRY_BYTES + 1)]}),
        job(gang={"size": limits.GANG + 1}),
        jobs_pb2.JobSpec(vertices=[{}] * 1_000_000),
    ]
    with sender(target) as send:
        for spec in specs:
            request = jobs_pb2.SubmitJobRequest(spec=spec)
            failure = send("/slotyard.v1.Jobs/SubmitJob", request.SerializeToString())
            assert failure.code() is INVALID and "limit" in failure.details()
        # Parsed, its sixty million empty vertices would take many gigabytes.
        vertices = b"\x1a\x00" * 60_000_000
        failure = send("/slotyard.v1.Jobs/SubmitJob", BytesValue(value=vertices).SerializeToString())
        assert "1,500,000 may be messages" in failure.details()
    assert peak_memory(target.jobmanager.pid) < 1.5 * limits.GIB
    target.client().submit(Command(["true"], scratch=True)).wait(30)


def test_a_control_message_has_room_for_the_largest_report_of_a_dataflow(target):
    """A node sends an outcome again until it is taken, so a refusal would cut it off for good."""
    data = BytesValue(value=bytes(2 * limits.SPLIT_BYTES + limits.BATCH_BYTES)).SerializeToString()
    unknown_field = b"\xa2\x06" + data[1:]
    with sender(target) as send:
        failure = send("/slotyard.v1.TaskManagers/Control", unknown_field)
    assert failure.code() is not grpc.StatusCode.UNIMPLEMENTED and "limit" not in failure.details()
