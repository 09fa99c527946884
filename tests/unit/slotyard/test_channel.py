"""Frames survive any cutting of the stream, and a ticket claims exactly its own task."""

import os
import socket
import struct
from contextlib import ExitStack
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard.runner.channel import (
    TICKET,
    TICKET_MASK,
    Batch,
    Descriptors,
    Detail,
    FrameReader,
    Outcome,
    TaskSource,
    frame,
    wire_text,
)

times = st.floats(allow_nan=False)
details = st.builds(Detail, st.text(), st.text(), st.none() | st.integers(-64, 255), unstarted=st.booleans())
outcomes = st.builds(Outcome, st.integers(0, TICKET_MASK), times, times, st.binary(), st.none() | details)


def reader():
    return FrameReader(msgspec.msgpack.Decoder(Outcome))


@given(st.lists(outcomes, max_size=6), st.data())
def test_each_message_appears_as_soon_as_its_last_byte_does(messages, data):
    stream, ends = b"", []
    for message in messages:
        stream += frame(message)
        ends.append(len(stream))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    frames, received = reader(), []
    for start, stop in pairwise([0, *cuts, len(stream)]):
        received += frames.feed(stream[start:stop])
        assert received == messages[: sum(end <= stop for end in ends)]
        assert frames.is_inside_a_frame == (stop not in (0, *ends))


@given(outcomes, st.data())
def test_damaged_frame_gives_an_outcome_or_a_value_error(message, data):
    damaged = bytearray(frame(message))
    for position in data.draw(st.lists(st.integers(4, len(damaged) - 1), min_size=1)):
        damaged[position] = data.draw(st.integers(0, 255))
    try:
        (decoded,) = reader().feed(bytes(damaged))
    except ValueError:
        return
    assert isinstance(decoded, Outcome)


@given(st.integers(2**26 + 1, 2**32 - 1))
def test_absurd_length_is_refused_before_its_body_comes(length):
    with pytest.raises(ValueError, match=f"a frame of {length} bytes"):
        reader().feed(struct.pack("=I", length))


@given(st.text(st.characters() | st.characters(categories=["Cs"])), st.integers(1, 30))
def test_wire_text_is_short_valid_and_otherwise_unchanged(text, limit):
    safe = wire_text(text, limit)
    assert len(safe.encode().decode()) <= limit
    if len(text) <= limit and text.isprintable():
        assert safe == text


@given(
    first=st.integers(0, 5) | st.integers(TICKET_MASK - 20, TICKET_MASK + 5),
    batches=st.lists(st.lists(st.booleans(), min_size=1, max_size=8), max_size=6),
)
def test_tickets_claim_their_own_tasks_across_revocations_and_wraparound(first, batches):
    with ExitStack() as stack:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        tickets, issue = os.pipe()
        stack.callback(os.close, tickets)
        source, expected = TaskSource(Descriptors(theirs.detach(), tickets, -1)), []
        for issued in batches:
            tasks = [(first + at, 0, b"", 0) for at in range(len(issued))]
            ours.sendall(frame(Batch(first, tasks, [])))
            expected += [(task[0] & TICKET_MASK, task) for task, on in zip(tasks, issued, strict=True) if on]
            first += len(tasks)
        os.write(issue, b"".join(TICKET.pack(ticket) for ticket, _ in expected))
        os.close(issue)
        assert [source.claim() for _ in expected] == expected
        with pytest.raises(EOFError):
            source.claim()
