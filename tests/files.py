"""Drives sources and sinks as a job would, with no cluster."""

import os
from pathlib import Path

import cloudpickle

from slotyard.runner.program import Setting


def read(source, width=1):
    splits = source.list_splits(width)
    elsewhere = cloudpickle.loads(cloudpickle.dumps(source))
    return [record for split in splits for batch in elsewhere.read(split.data) for record in batch.records]


def setting(run="job-1", attempt=1):
    return Setting(run, attempt, Path("/nonexistent"), memory=0, sharers=1)


def stage(sink, index, records, run="job-1", attempt=1):
    writer = cloudpickle.loads(cloudpickle.dumps(sink)).open(index, setting(run, attempt))
    for record in records:
        writer.write([record])
    return writer.finish()


def write(sink, *parts, run="job-1"):
    sink.prepare(setting(run))
    sink.commit([stage(sink, index, part, run) for index, part in enumerate(parts)], setting(run))


def saved(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def entries(directory):
    return sorted(os.listdir(directory))
