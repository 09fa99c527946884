"""The JSON in the journal's columns. Its field names are part of the format."""

import msgspec

from jobmanager.execution.graph import JobSummary
from jobmanager.instances.instance import Registration
from slotyard.resources import Resources


def encode(value: JobSummary | Registration) -> bytes:
    return msgspec.json.encode(value, enc_hook=dict)


def decode_summary(data: bytes) -> JobSummary:
    return msgspec.json.decode(data, type=JobSummary)


def decode_registration(data: bytes) -> Registration:
    return msgspec.json.decode(data, type=Registration, dec_hook=lambda _, amounts: Resources(amounts))
