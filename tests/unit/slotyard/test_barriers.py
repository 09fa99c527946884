"""Streaming edges inside one runner: alignment, routing, watermarks, and the bound on work in flight."""

import random
import socket
from collections import deque
from math import inf
from unittest.mock import Mock, call

import pytest

from slotyard.runner.exchange.link import Link, Mailbox
from slotyard.runner.exchange.pipelined import PipelinedPartition
from slotyard.runner.operators.keys import stable_hash
from slotyard.runner.streaming import senders
from slotyard.runner.streaming.base import Batch, Splits, StreamPlace
from slotyard.runner.streaming.elements import Barrier, End, Idle, Records, Watermark
from slotyard.runner.streaming.gate import Gate
from slotyard.runner.streaming.outlets import QUEUE_SECONDS, EdgeOutlet, Window
from slotyard.runner.streaming.watermarks import Confluence, Watermarks
from tests.exchange import ATTEMPT, reads


class Edge:
    """Some producers and one consumer."""

    def __init__(self, connection, producers):
        link = Link(connection)
        self.partitions = [PipelinedPartition(link, 1, 1) for _ in range(producers)]
        self.outlets = list(map(EdgeOutlet, self.partitions))
        with link.lock:
            link.offer({(0, index, ATTEMPT): each for index, each in enumerate(self.partitions)})
        self.gate = Gate(link, [reads(["a"] * producers, pipelined=True)], Mailbox(deque(), link.condition()))

    def send(self, producer, *elements):
        for element in elements:
            self.outlets[producer].signal(element)
        self.outlets[producer].flush()

    def take(self):
        elements = []
        while taken := self.gate.take():
            elements.append(taken[1])
            self.gate.done(taken[0])
        return elements


@pytest.fixture
def edge():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Edge(ours, 3)


def record(value):
    return Records.of(Batch([value]))


def test_a_channel_is_held_back_from_its_barrier_until_all_have_sent_theirs(edge):
    edge.send(0, record("before"), Barrier(1, False), record("after"))
    edge.send(1, Barrier(1, False))
    edge.send(2, record("slow"))

    assert edge.take() == [record("before"), record("slow")]
    assert edge.partitions[0].untaken(0), "a channel that is held back is granted nothing"

    edge.send(2, Barrier(1, False))

    assert edge.take() == [Barrier(1, False), record("after")]
    assert not any(each.untaken(0) for each in edge.partitions)


def test_an_aborted_checkpoint_frees_its_channels_and_its_late_barriers_are_dropped(edge):
    edge.send(0, Barrier(1, False), record(0))
    assert edge.take() == []

    edge.gate.abandon(1)
    edge.send(1, Barrier(1, False), record(1))
    edge.send(2, Barrier(1, False))

    assert edge.take() == [record(0), record(1)]


def test_a_later_barrier_ends_an_alignment(edge):
    edge.send(0, Barrier(1, False), record(0), Barrier(2, False), record("after"))
    assert edge.take() == []

    edge.send(1, Barrier(2, False))
    assert edge.take() == [record(0)]

    edge.send(2, Barrier(1, False), Barrier(2, False))
    assert edge.take() == [Barrier(2, False), record("after")]


@pytest.mark.parametrize("seed", range(20))
def test_each_barrier_parts_the_records_before_it_from_those_after(edge, seed):
    chance, scripts, taken = random.Random(seed), [deque() for _ in range(3)], []
    for script in scripts:
        for epoch in range(5):
            script.extend([record(epoch)] * chance.randrange(4))
            # A source may miss the trigger of any but the last.
            script.extend([Barrier(epoch + 1, False)] * (epoch == 4 or chance.random() < 0.85))
    sent = sum(isinstance(each, Records) for script in scripts for each in script)
    whole = [n for n in range(1, 6) if all(Barrier(n, False) in script for script in scripts)]

    while waiting := [at for at, script in enumerate(scripts) if script]:
        script = scripts[producer := chance.choice(waiting)]
        edge.send(producer, *(script.popleft() for _ in range(min(chance.randint(1, 3), len(script)))))
        taken += edge.take() if chance.random() < 0.5 else []
    taken += edge.take()

    assert [each.checkpoint for each in taken if isinstance(each, Barrier)] == whole
    assert len(taken) == sent + len(whole)
    for checkpoint in whole:
        cut = taken.index(Barrier(checkpoint, False))
        for at, element in enumerate(taken):
            if isinstance(element, Records):
                assert (element.batch(0).records[0] < checkpoint) == (at < cut)


def test_a_frame_larger_than_the_credit_gets_through(edge):
    edge.partitions[0].has_room = lambda: True
    edge.send(0, large := record(bytes(3_000_000)))

    assert edge.take() == [large]


def test_only_the_last_of_consecutive_finite_watermarks_is_sent(edge):
    for watermark in (1, 2, inf):
        edge.outlets[0].advance(watermark)
    edge.outlets[0].flush()

    assert edge.take() == [Watermark(2)]


@pytest.mark.parametrize("rates", [(100_000, 50), (50, 100_000), (1000, 1)])
def test_the_window_follows_the_consumers_rate(rates):
    window, now, frames = Window(), 0.0, deque()
    for rate in rates:
        for _ in range(200):
            while window.in_flight < window.size:
                frames.append(window.size // 4 + 1)
                window.sent(1, frames[-1], now)
            now += frames.popleft() / rate
            window.taken(len(frames), now)

        assert rate * QUEUE_SECONDS / 2 <= window.size <= max(rate * QUEUE_SECONDS * 2, 1)


@pytest.mark.parametrize("width", [1, 2, 4, 7])
def test_keyed_records_go_to_the_owner_of_their_group_in_order(width):
    outlet = Mock(width=width)
    sender = senders.Keyed(0, StreamPlace("key", Mock(), key_groups=16, outlets={0: outlet}))
    keys = [*range(40), *map(str, range(40)), ("a", 1), 3.0, None] * 2

    for _ in range(2):  # The second time, it remembers routes.
        outlet.reset_mock()
        sender.push(Batch(list(range(len(keys))), times=[at / 2 for at in range(len(keys))], keys=keys))

        sent = {each.args[0]: each.args[1] for each in outlet.put.call_args_list}
        assert sorted(sent) == list(range(width))
        for place, batch in sent.items():
            own = [at for at, key in enumerate(keys) if stable_hash(key) % 16 * width // 16 == place]
            assert (batch.records, batch.times) == (own, [at / 2 for at in own])
            assert batch.keys == [keys[at] for at in own]


def idle(is_idle, unanimous=False):
    return Idle(is_idle, unanimous, reaches_all=True)


def rested(unanimous):
    inputs = Confluence([0, 0])
    signals = inputs.advance(0, 5) + inputs.advance(1, 5)
    signals += inputs.set_idle(0, idle(True, unanimous)) + inputs.set_idle(1, idle(True, unanimous))
    assert signals == [5, True]
    return inputs


def test_a_channel_that_wakes_holds_the_watermark():
    inputs = rested(unanimous=False)
    assert inputs.set_idle(0, idle(False)) + inputs.advance(0, 10) == [False, 10]

    assert inputs.set_idle(1, idle(False)) + inputs.advance(0, 20) == []
    assert inputs.advance(1, 15) == [15]


def test_a_sender_that_has_yet_to_hear_of_the_waking_is_waited_for():
    inputs = rested(unanimous=True)

    for channel, expected in ((0, [False]), (1, [10, True])):
        signals = inputs.set_idle(channel, idle(False, True)) + inputs.advance(channel, 10)
        assert signals + inputs.set_idle(channel, idle(True, True)) == expected


def test_an_input_that_ends_does_not_close_an_idle_ones_windows():
    inputs = Confluence([0, 1])
    inputs.advance(0, 5)
    inputs.set_idle(1, idle(True))

    assert inputs.end(0, End(False, False)) == [True]
    assert not inputs.ended
    assert not inputs.is_unanimous()


class Source:
    def __init__(self, *splits, idle=None):
        self.out = Mock()
        self.operator = Watermarks(1, idle, StreamPlace("time", self.out))
        self.has(*splits)

    def has(self, *splits):
        self.operator.set_splits(Splits(frozenset(splits), frozenset(splits)))

    def reads(self, split, time):
        self.operator.push(Batch([None], times=[time], split=split))

    def signals(self):
        signals = [each for each in self.out.mock_calls if each[0] != "emit"]
        self.out.reset_mock()
        return signals


def test_the_slowest_split_sets_the_watermark():
    source = Source("a", "b")

    source.reads("a", 50)
    assert source.signals() == []
    source.reads("b", 10)
    assert source.signals() == [call.advance(9)]
    source.has("a")
    assert source.signals() == [call.advance(49)]
    source.has()
    assert source.signals() == [call.set_idle(True)]


def test_a_starved_split_is_left_out_until_it_has_records():
    source = Source("a", "b", idle=60)
    source.reads("a", 50)

    source.operator.tick(source.operator.due())
    assert source.signals() == [call.advance(49)]
    source.operator.tick(source.operator.due())
    assert source.signals() == [call.set_idle(True)]
    assert source.operator.due() == inf
    source.reads("b", 70)
    assert source.signals() == [call.set_idle(False), call.advance(69)]


def test_splits_that_keep_arriving_do_not_stall_the_watermark():
    source = Source("0", "1")
    for number in range(4):
        source.reads(str(number), number * 10)
        source.has(str(number + 1), str(number + 2))

    assert source.signals()[-1] == call.advance(19)
