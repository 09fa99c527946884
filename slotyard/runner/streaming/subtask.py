"""One streaming subtask's loop: takes input, orders and timers in turn, until it is told to end."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from math import inf, isfinite
from time import monotonic, time
from typing import Final, Protocol

from slotyard.runner import events
from slotyard.runner.deployment import Subtask
from slotyard.runner.exchange.inputs import pipelined_requests
from slotyard.runner.exchange.link import Link, Mailbox
from slotyard.runner.exchange.pipelined import PipelinedPartition
from slotyard.runner.program import Setting
from slotyard.runner.streaming.chain import Chain, Round
from slotyard.runner.streaming.elements import Barrier, Element, End, Idle, Records, Watermark
from slotyard.runner.streaming.files import Saved, Tally
from slotyard.runner.streaming.gate import Gate
from slotyard.runner.streaming.outlets import EdgeOutlet
from slotyard.runner.streaming.plan import StreamStep
from slotyard.runner.streaming.source import Read
from slotyard.runner.streaming.watermarks import Confluence, Signal

_LINGER_SECONDS: Final = 0.004
"""While there is more to do, output gathers for up to this long."""
_SHORTEST_NAP: Final = 0.001
_LONGEST_NAP: Final = 0.016
"""A source with nothing to read is polled less and less often, down to this."""
_LONGEST_WAIT: Final = 1.0
"""Timers go by the clock, which may be set."""


class Host(Protocol):
    def save(self, checkpoint: int, subtask: Subtask, states: Mapping[str, Saved], tally: Tally) -> None: ...

    def report(self) -> None: ...


class StreamSubtask:
    def __init__(
        self, subtask: Subtask, link: Link, partitions: Mapping[int, PipelinedPartition], host: Host
    ) -> None:
        self._subtask = subtask
        self._host = host
        self._mailbox = Mailbox(deque(), link.condition())
        self._orders: deque[events.Trigger | events.Settled] = deque()
        self._inputs = Confluence([each.edge for each in pipelined_requests(subtask.inputs)])
        self._outlets = {
            edge: EdgeOutlet(partition, self._inputs.is_unanimous) for edge, partition in partitions.items()
        }
        self._link = link
        self._chain: Chain | None = None
        self._paused_at = self._completed = self._records = 0
        self._is_drained = self._is_over = False
        self._flushed = 0.0
        self._nap = _SHORTEST_NAP
        self._gauged = (monotonic(), 0, 0.0)
        self._rates = (0.0, 0.0)

    def order(self, order: events.Trigger | events.Settled) -> None:
        """The link's lock must be held."""
        self._orders.append(order)
        self._mailbox.arrived.notify()

    def gauge(self) -> events.Gauge | None:
        """None until it has been restored. It is called from other threads, one at a time."""
        if not (chain := self._chain):
            return None
        now, blocked = monotonic(), sum(each.blocked_seconds() for each in self._outlets.values())
        then, records, was_blocked = self._gauged
        if (seconds := now - then) >= 0.5:
            self._gauged = now, self._records, blocked
            self._rates = (self._records - records) / seconds, min(max(blocked - was_blocked, 0) / seconds, 1)
        return events.Gauge(
            self._subtask.vertex,
            self._subtask.index,
            *self._rates,
            chain.watermark if isfinite(chain.watermark) else None,
            chain.root.lag if isinstance(chain.root, Read) else None,
            chain.counts.late,
            chain.counts.bad,
            self._is_drained,
        )

    def run(self, steps: Sequence[StreamStep], shared: Round, setting: Setting) -> None:
        with ExitStack() as closing:
            chain = self._chain = Chain(steps, self._subtask, shared, setting, self._outlets, closing)
            self._gate = Gate(self._link, self._subtask.inputs, self._mailbox)
            self._host.report()
            while not self._is_over:
                if self._orders:
                    self._obey(chain, self._orders.popleft())
                else:
                    self._step(chain)
            self._gate.close()

    def _step(self, chain: Chain) -> None:
        if isinstance(chain.root, Read):
            patience = inf if self._paused_at or self._is_drained else self._read(chain, chain.root)
        elif taken := self._gate.take():
            self._receive(chain, *taken)
            self._gate.done(taken[0])
            patience = 0
        else:
            patience = inf
        # At the end of a round, a producer may hear of it and leave before this subtask has.
        if self._gate.lost and not self._paused_at:
            raise self._gate.lost
        if not self._paused_at and (due := chain.due()) < inf:
            if due <= (now := time()):
                chain.tick(now)
            patience = min(patience, due - now)
        if patience > 0 or monotonic() - self._flushed >= _LINGER_SECONDS:
            self._flush()
        if patience > 0:
            with self._mailbox.arrived:
                if not (self._orders or self._mailbox.deliveries):
                    self._mailbox.arrived.wait(min(patience, _LONGEST_WAIT))

    def _read(self, chain: Chain, source: Read) -> float:
        """Returns how long to wait before the next poll."""
        if (count := source.poll()) is not None:
            self._records += count
            self._nap = _SHORTEST_NAP / 2
            return 0
        if source.ended:
            self._drain(chain)
        self._nap = min(self._nap * 2, _LONGEST_NAP)
        return self._nap

    def _receive(self, chain: Chain, channel: int, element: Element) -> None:
        match element:
            case Records():
                with chain.root.blame():
                    batch = element.batch(self._gate.edges[channel])
                self._records += len(batch.records)
                chain.root.push(batch)
            case Watermark():
                _signal(chain, self._inputs.advance(channel, element.time))
            case Idle():
                _signal(chain, self._inputs.set_idle(channel, element))
            case Barrier():
                self._checkpoint(chain, element)
            case End():
                _signal(chain, self._inputs.end(channel, element))
                if self._inputs.ended:
                    self._drain(chain)

    def _obey(self, chain: Chain, order: events.Trigger | events.Settled) -> None:
        if isinstance(order, events.Trigger):
            if isinstance(chain.root, Read):
                self._checkpoint(chain, Barrier(order.checkpoint, order.pause))
            return
        self._gate.abandon(order.up_to)
        if self._paused_at <= order.up_to:
            self._paused_at = 0
        if order.completed > self._completed:
            self._completed = order.completed
            chain.completed(order.completed)
        self._is_over = order.end

    def _checkpoint(self, chain: Chain, barrier: Barrier) -> None:
        self._paused_at = barrier.checkpoint if barrier.pause else 0
        chain.flush()
        for outlet in self._outlets.values():
            outlet.signal(barrier)
        self._flush()
        tally = Tally(chain.counts.late, chain.counts.bad, chain.watermark)
        states = chain.snapshot(barrier.checkpoint)
        if barrier.pause:
            self._host.report()  # The job keeps the last counts that it heard.
        self._host.save(barrier.checkpoint, self._subtask, states, tally)

    def _drain(self, chain: Chain) -> None:
        chain.finish()
        for outlet in self._outlets.values():
            outlet.end()
        self._flush()
        self._is_drained = True
        self._host.report()

    def _flush(self) -> None:
        for outlet in self._outlets.values():
            outlet.flush()
        self._flushed = monotonic()


def _signal(chain: Chain, signals: list[Signal]) -> None:
    for signal in signals:
        if isinstance(signal, bool):
            chain.root.set_idle(signal)
        else:
            chain.root.advance(signal)
