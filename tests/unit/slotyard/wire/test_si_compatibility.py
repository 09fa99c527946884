"""The generated si.v1 descriptors against the reference's table of version 1.0.0, field by field."""

import re

import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from slotyard.wire.v1 import si_pb2
from tests.support import ROOT, require

REFERENCE = ROOT.parent / "shared" / "reference" / "yunikorn.md"
FILE = FileDescriptorProto.FromString(si_pb2.DESCRIPTOR.serialized_pb)


def table(heading):
    """The rows of the table whose first column has this heading."""
    require(REFERENCE.exists(), str(REFERENCE))
    found = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", REFERENCE.read_text(encoding="utf-8"), re.M)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in found[1].splitlines()]


def written(field, message: DescriptorProto):
    """The field's type and label, in the table's notation."""
    name = field.type_name.rpartition(".")[2]
    name = name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    for entry in message.nested_type:
        if entry.name == name and entry.options.map_entry:
            return "{" + ",".join(written(each, entry) for each in entry.field) + "}"
    return f"[{name}]" if field.label == FieldDescriptorProto.LABEL_REPEATED else name


@pytest.fixture
def messages():
    fields = r"(\d+) (\w+): (\S+?)(?:;| |$)"
    return {name: set(re.findall(fields, text)) for name, text in table("Message")}


def test_the_service_has_the_same_paths_and_streams():
    def side(streaming, type_name):
        return "stream " * streaming + type_name.removeprefix(".si.v1.")

    (service,) = FILE.service
    assert (FILE.package, service.name, FILE.syntax) == ("si.v1", "Scheduler", "proto3")
    assert [
        [
            each.name,
            side(each.client_streaming, each.input_type),
            side(each.server_streaming, each.output_type),
        ]
        for each in service.method
    ] == [row[:3] for row in table("RPC")]


def test_every_message_that_travels_has_the_same_fields(messages):
    travelling, frontier = {}, [word.split()[-1] for row in table("RPC") for word in row[1:3]]
    while frontier:
        if (name := frontier.pop()) in messages and name not in travelling:
            travelling[name] = messages[name]
            frontier += [word for *_, kind in messages[name] for word in re.findall(r"\w+", kind)]

    assert travelling == {
        message.name: {(str(each.number), each.name, written(each, message)) for each in message.field}
        for message in FILE.message_type
    }


def test_only_a_priority_is_a_oneof():
    found = {
        (message.name, message.oneof_decl[each.oneof_index].name, each.number)
        for message in FILE.message_type
        for each in message.field
        if each.HasField("oneof_index")
    }
    assert found == {("Priority", "priority", 1), ("Priority", "priority", 2)}


def test_every_enum_has_the_same_values():
    wanted = {name: values.split("; ") for name, values in table("Enum")}
    enums = {each.name: each for each in FILE.enum_type}
    enums |= {
        f"{message.name}.{each.name}": each for message in FILE.message_type for each in message.enum_type
    }

    assert len(enums) == 2
    for name, enum in enums.items():
        assert [f"{each.number} {each.name}" for each in enum.value] == wanted[name]
