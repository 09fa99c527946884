"""Finds the JobManager that leads, for clients and daemons alike.

The health of every known address is watched, side by side. So a leader that is paused or cut off, and
whose connections stay open, is left as soon as its successor serves. A cluster that has one address, and
never names another, gets no watch and no thread.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Final, NamedTuple

import grpc

from slotyard import limits
from slotyard.digits import number_in
from slotyard.errors import InvalidRequest
from slotyard.files import write_private
from slotyard.wire import channels
from slotyard.wire.access import Access, distinct, is_loopback, parse_addresses, split_address
from slotyard.wire.channels import Trailers

if TYPE_CHECKING:
    from grpc_health.v1.health_pb2_grpc import HealthStub

TERM_KEY: Final = "slotyard-term"
"""Trails the answers of a leader whose journal is shared: `JOURNAL_ID EPOCH ADDRESS,ADDRESS...`."""
LOCATE_SECONDS: Final = 1.0
"""How long a first call waits to hear from every address, when none has said that it leads."""
_CHECK_SECONDS: Final = 5
_RETRY_SECONDS: Final = 0.1


class Term(NamedTuple):
    journal: str = ""
    epoch: int = 0


class Candidates:
    """What is known of each address, and so which one to dial. It does no I/O."""

    def __init__(self, first: str) -> None:
        self.current = first
        self.hinted = ""
        self.leading: dict[str, Term] = {}
        """A paused leader stays here, below its successor's epoch."""
        self.standing_by: set[str] = set()
        self.heard_of: set[str] = set()
        self._term: Term | None = None

    @property
    def has_leader(self) -> bool:
        return self.current in self.leading

    def note(self, address: str, term: Term | None, standing_by: bool = False) -> None:
        """With no term, it does not lead."""
        self.heard_of.add(address)
        self.leading.pop(address, None)
        self.standing_by.discard(address)
        if term:
            self.leading[address] = term
        elif standing_by:
            self.standing_by.add(address)
        self.choose()

    def choose(self) -> None:
        # Another cluster may have taken over an address, so only those that are trusted change the journal.
        trusted = self.leading.get(self.current) or self.leading.get(self.hinted)
        if self._term is None or (trusted and trusted.journal != self._term.journal):
            self._term = trusted or next(iter(self.leading.values()), None)
        if known := self._term:
            rivals = [each for each, term in self.leading.items() if term.journal == known.journal]
            # One leader may have two addresses, as with a tunnel, and then the one in use stays.
            best = max(rivals, key=lambda each: (self.leading[each], each == self.current), default="")
            if best and self.leading[best] >= known:
                self.current, self._term = best, self.leading[best]

    def settle_for_standby(self) -> None:
        """A standby refuses calls outright, whereas one sent to a silent leader may yet be carried out."""
        if not self.has_leader and self.current not in self.standing_by:
            self.current = min(self.standing_by, default=self.current)


class Finder:
    """Safe to share between threads. `on_news` is called, in any of them, after each thing it hears."""

    def __init__(self, access: Access, on_news: Callable[[], object]) -> None:
        self.given = access
        self._on_news = on_news
        self._candidates = Candidates(access.address)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._watches: dict[str, grpc.Channel] = {}
        self._named = self._recall()
        if len(self._addresses()) > 1:
            with self._changed:
                self._watch_all()

    @property
    def address(self) -> str:
        """The one to dial now."""
        return self._candidates.current

    @property
    def has_leader(self) -> bool:
        return self._candidates.has_leader

    @property
    def knows_several(self) -> bool:
        return len(self._watches) > 1

    @property
    def may_elect(self) -> bool:
        """A JobManager of a shared journal answers, so a call that fails now should soon succeed."""
        candidates = self._candidates
        return bool(candidates.standing_by) or any(term.journal for term in list(candidates.leading.values()))

    @property
    def is_located(self) -> bool:
        return self.has_leader or self._candidates.heard_of.issuperset(list(self._watches))

    def locate(self, seconds: float) -> None:
        """Before a first call, waits for at most so long to learn where it should go."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_located or self._closed.is_set(), seconds)
            self._candidates.settle_for_standby()

    def hear(self, address: str, trailers: Trailers) -> None:
        """Takes what trailed any answer or refusal from that address."""
        if (term := channels.trailer(trailers, TERM_KEY)) is not None:
            self._hear_leader(address, term)
        elif (hint := channels.trailer(trailers, channels.LEADER_KEY)) is not None:
            with self._changed:
                if hinted := self._usable(hint):
                    self._candidates.hinted = hinted[0]
                if address not in self._watches:  # A watch knows better than a refusal, which may be old.
                    self._candidates.note(address, None, standing_by=True)
                self._candidates.choose()
                self._watch_all()
            self._tell()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            watches, self._watches = self._watches, {}
            self._changed.notify_all()
        for channel in watches.values():
            channel.close()

    def _hear_leader(self, address: str, text: str) -> None:
        journal, _, rest = text.partition(" ")
        epoch, _, listed = rest.partition(" ")
        term = Term(journal, number_in(epoch) or 0)
        with self._changed:
            self._candidates.note(address, term)
            if address == self.address and (named := self._usable(listed)) and named != self._named:
                self._named = named
                self._remember()
            self._watch_all()
        self._tell()

    def _tell(self) -> None:
        with self._changed:
            self._changed.notify_all()
        if not self._closed.is_set():
            self._on_news()

    def _addresses(self) -> tuple[str, ...]:
        candidates = self._candidates
        known = [candidates.current, candidates.hinted, *self.given.addresses, *self._named]
        return distinct(filter(self._may_dial, filter(None, known)))

    def _may_dial(self, address: str) -> bool:
        return bool(self.given.ca) or is_loopback(split_address(address)[0])

    def _usable(self, listed: str) -> tuple[str, ...]:
        """What cannot be read is no worse than what was never said."""
        with suppress(InvalidRequest):
            return parse_addresses(",".join(listed.split(",")[: limits.JOBMANAGERS]), "")
        return ()

    def _recall(self) -> tuple[str, ...]:
        with suppress(OSError, ValueError):
            return self._usable(self.given.memo.read_text()) if self.given.memo else ()
        return ()

    def _catch_up(self) -> None:
        """A JobManager that has just gone may have named a new standby only to another process here."""
        noted = self._recall()
        with self._changed:
            self._named = distinct([*self._named, *noted])
            self._watch_all()

    def _remember(self) -> None:
        if memo := self.given.memo:
            with suppress(OSError):  # With a home that cannot be written, each process learns them afresh.
                memo.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                memo.parent.mkdir(exist_ok=True)
                write_private(memo, ",".join(self._named) + "\n")

    def _watch_all(self) -> None:
        wanted = () if self._closed.is_set() else self._addresses()
        for address in self._watches.keys() - wanted:
            self._watches.pop(address).close()
            self._candidates.note(address, None)
        for address in wanted:
            if address not in self._watches:
                channel = self._watches[address] = channels.open_channel(replace(self.given, address=address))
                threading.Thread(
                    target=self._watch, args=(address, channel), name=f"slotyard-watch-{address}", daemon=True
                ).start()

    def _watch(self, address: str, channel: grpc.Channel) -> None:
        from grpc_health.v1 import health_pb2_grpc

        with self._changed:  # Making a stub on a closed channel crashes the process.
            if self._watches.get(address) is not channel:
                return
            health = health_pb2_grpc.HealthStub(channel)
        patient = False  # The first failure is news. After it, only an answer is.
        while self._watches.get(address) is channel:
            # gRPC raises ValueError on a channel that has been closed.
            with suppress(grpc.RpcError, ValueError):
                for text in _terms(health, patient):
                    if text is None:
                        self._note_follower(address, standing_by=True)
                    else:
                        self._hear_leader(address, text)
            self._catch_up()
            self._note_follower(address, standing_by=False)
            patient = True
            self._closed.wait(_RETRY_SECONDS)

    def _note_follower(self, address: str, standing_by: bool) -> None:
        with self._changed:
            self._candidates.note(address, None, standing_by)
        self._tell()


def _terms(health: "HealthStub", patient: bool) -> Iterable[str | None]:
    """With each change at that address: its term if it leads, and None if it stands by. No token is sent."""
    from grpc_health.v1 import health_pb2

    request = health_pb2.HealthCheckRequest()
    serving = health_pb2.HealthCheckResponse.SERVING
    updates = health.Watch(request, wait_for_ready=patient)
    try:
        for update in updates:
            if update.status != serving:
                yield None
                continue
            answer, call = health.Check.with_call(request, timeout=_CHECK_SECONDS)
            if answer.status != serving:
                return  # Watching afresh settles which of the two is the later.
            yield channels.trailer(call.trailing_metadata(), TERM_KEY) or ""
    finally:
        updates.cancel()
