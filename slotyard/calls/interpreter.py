"""Describes this process's interpreter, so that a slot's runner can be one like it."""

import os
import sys

from slotyard.options import Options
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import escape


def describe_interpreter(vertex: pb.Vertex, options: Options) -> None:
    """The vertex already has the submitter's surroundings."""
    calls, surroundings = vertex.calls, vertex.surroundings
    calls.interpreter = escape(sys.executable)
    calls.version = f"{sys.version_info.major}.{sys.version_info.minor}"
    calls.path.extend(escape(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str))
    if not options.get("cwd"):
        calls.directory, surroundings.directory = surroundings.directory, ""
