"""A Command: a program to run once, once for each index or entry of an array, or as a gang."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

from slotyard import limits
from slotyard.entries import read_entries
from slotyard.errors import InvalidRequest
from slotyard.indexes import Indexes, parse_array
from slotyard.options import Options, PathLike, add_submitter, spec_from, whole_number
from slotyard.wire.checks import check_spec
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import escape, range_to_wire


class Command:
    """A job for `Client.submit`. It is checked when it is made.

    `argv` is a list of arguments, run without a shell, or one string, which is given to `sh -c`.
    `array` is a range, a list of indexes or text such as "1-100%10". `entries`, or the lines of the file
    `each_line`, make one task each. `throttle` is the most tasks that run at once. `gang` is a number of
    tasks that start together or not at all, and `nodes` is a gang with one task a node. The other keywords
    are the options of `slotyard submit`.
    """

    def __init__(
        self,
        argv: Sequence[PathLike] | str,
        *,
        array: Iterable[int] | str | None = None,
        entries: Iterable[object] | None = None,
        each_line: PathLike | None = None,
        throttle: int | None = None,
        gang: int | None = None,
        nodes: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._options = options
        self._spec = spec_from(options)
        vertex = self._spec.vertices[0]
        if sum(shape is not None for shape in (array, entries, each_line)) > 1:
            raise InvalidRequest(
                "give only one of array, entries and each-line; to limit how many run at once, use throttle"
            )
        if array is not None:
            _set_indexes(vertex, array)
        elif each_line is not None or entries is not None:
            _set_entries(vertex, entries if entries is not None else read_entries(each_line or ""))
        if throttle is not None:
            vertex.throttle = whole_number(throttle, "throttle", 1, limits.AMOUNT)
        _set_gang(vertex, gang, nodes)
        vertex.command.argv.extend(map(escape, _arguments(argv, vertex.HasField("array"))))
        if array is not None and any("{entry}" in each for each in vertex.command.argv):
            raise InvalidRequest(
                "the command uses {entry}, but the array has only indexes; use {index}, or each-line"
            )
        check_spec(self._spec)

    def __repr__(self) -> str:
        return f"Command({self._spec.vertices[0].command.argv[:]})"


def spec_to_submit(command: Command) -> tuple[pb.JobSpec, Path | None]:
    """The command's spec in this process's present surroundings, and the directory to upload, if any."""
    spec = pb.JobSpec()
    spec.CopyFrom(command._spec)
    return spec, add_submitter(spec, command._options)


def vertex_of(command: Command) -> pb.Vertex:
    """As it was checked, with nothing of the submitter's."""
    return command._spec.vertices[0]


def _arguments(argv: Sequence[PathLike] | str, is_array: bool) -> list[str]:
    if not isinstance(argv, str):
        return [_text(argument) for argument in argv]
    if not argv.strip():
        raise InvalidRequest("the command is empty")
    if is_array and "{entry}" in argv:
        raise InvalidRequest(
            "a shell would run what {entry} holds as code\n"
            'write "$SLOTYARD_ENTRY", or give a list of arguments'
        )
    return ["/bin/sh", "-c", argv]


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _set_indexes(vertex: pb.Vertex, array: Iterable[int] | str) -> None:
    if isinstance(array, str):
        indexes, vertex.throttle = parse_array(array)
    elif isinstance(array, range):
        indexes = Indexes.of(array)
    elif isinstance(array, Iterable):
        indexes = Indexes.of(whole_number(index, "array", 0, limits.INDEX) for index in array)
    else:
        raise InvalidRequest(f'array: {array!r} is not a range, a list of indexes or text like "1-100"')
    vertex.array.ranges.extend(map(range_to_wire, indexes.ranges))


def _set_gang(vertex: pb.Vertex, gang: int | None, nodes: int | None) -> None:
    if gang is not None and nodes is not None:
        raise InvalidRequest("give gang or nodes, not both: nodes is a gang with one task on each node")
    if gang is not None:
        vertex.gang.size = whole_number(gang, "gang", 1, limits.GANG)
    elif nodes is not None:
        vertex.gang.size, vertex.gang.one_per_node = whole_number(nodes, "nodes", 1, limits.GANG), True


def _set_entries(vertex: pb.Vertex, entries: Iterable[object]) -> None:
    if isinstance(entries, str | bytes):
        raise InvalidRequest("entries is a list of strings; for the lines of a file, use each_line")
    vertex.array.SetInParent()
    vertex.array.entries.extend([escape(entry if type(entry) is str else _text(entry)) for entry in entries])
