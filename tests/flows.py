"""Runs a flow's operators in this process, with lists in place of a cluster."""

import io
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from slotyard.runner import values
from slotyard.runner.deployment import Commit, Committable, Output, Prepare, Subtask
from slotyard.runner.operators.outputs import Collect, read_collected
from slotyard.runner.operators.plan import Role
from slotyard.runner.operators.program import load
from slotyard.runner.program import Frame, Setting
from slotyard.wire.v1 import jobs_pb2 as pb

DEFAULT_WIDTH = 2


class Partition:
    def __init__(self, frames, edge, producer, readers_of):
        self._frames, self._edge, self._producer, self._readers_of = frames, edge, producer, readers_of

    def write(self, subpartition, frame):
        for reader in self._readers_of(subpartition):
            self._frames[self._edge, reader].append(Frame(self._edge, self._producer, frame))


class Exchange:
    def __init__(self, writers, frames):
        self.writers, self._frames = writers, frames

    def read(self):
        return iter(self._frames)


def collect_here(stream, shuffled=False):
    """With `shuffled`, each subtask gets its frames in a random order."""
    collector = stream._sink("collect", Role.OPERATOR, Collect, None, None)
    spec, package, *_ = stream._pipeline.submission([*stream._pipeline.sinks, collector])
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(sys, "path", sys.path.copy()),
        mock.patch.object(values, "blob_directory", ""),
    ):
        for name, data in package.blobs.items():
            Path(directory, name).write_bytes(data)
        (spill := Path(directory, "spill")).mkdir()
        collected = _run(spec, load(package.code, Path(directory)), Setting("run", 1, spill, 0, 1), shuffled)
        assert not list(spill.iterdir())
    return read_collected(reversed(collected))


def _run(spec, program, setting, shuffled):
    widths = [vertex.operators.parallelism or DEFAULT_WIDTH for vertex in spec.vertices]
    sources = set(range(len(widths))) - {edge.consumer for edge in spec.edges}
    listed = program.prepare(Prepare({vertex: widths[vertex] for vertex in sources}), setting).splits
    frames, collected, committables = defaultdict(list), [], []
    for vertex, width in enumerate(widths):
        splits = [split.data for split in listed.get(vertex, [])]
        inputs = [number for number, edge in enumerate(spec.edges) if edge.consumer == vertex]
        for index in range(width):
            outputs, writers = _outputs(spec, widths, vertex, index, frames)
            arriving = [frame for edge in inputs for frame in frames.pop((edge, index), [])]
            if shuffled:
                random.Random(index).shuffle(arriving)
            own = splits[len(splits) * index // width : len(splits) * (index + 1) // width]
            subtask, file = Subtask(vertex, index, width, 1, [], outputs, own), io.BytesIO()
            committables.append(
                Committable(vertex, index, program.run(subtask, Exchange(writers, arriving), file, setting))
            )
            collected.append(file.getvalue())
    program.commit(Commit(committables), setting)
    return collected


def _outputs(spec, widths, vertex, index, frames):
    outputs, writers = [], {}
    for number, edge in enumerate(spec.edges):
        if edge.producer == vertex:
            count, readers_of = {
                pb.Edge.PATTERN_ALL_TO_ALL: (widths[edge.consumer], lambda subpartition: [subpartition]),
                pb.Edge.PATTERN_POINTWISE: (1, lambda _: [index]),
                pb.Edge.PATTERN_BROADCAST: (1, lambda _, width=widths[edge.consumer]: range(width)),
            }[edge.pattern]
            outputs.append(Output(number, False, count, 1, False))
            writers[number] = Partition(frames, number, index, readers_of)
    return outputs, writers
