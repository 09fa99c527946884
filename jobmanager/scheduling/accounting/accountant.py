"""Follows allocations, slots and nodes' readings, and puts each on its payer's tab and on its job's.

A tab is saved in the same commit as any change to what it holds. So the journal always says up to when the
allocations that it has were counted, and the next JobManager goes on from there.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Final

from jobmanager.core.objects import Allocation
from jobmanager.core.rmproxy import RMProxy
from jobmanager.execution.consumption import Consumption
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.plan import JobId
from jobmanager.scheduling.accounting.sheets import Payer, Sheet, Sheets
from jobmanager.scheduling.accounting.tabs import JobTab, PayerTab, StoredJobUsage, Tab
from jobmanager.scheduling.events import Now, SlotUse
from jobmanager.scheduling.records import JournalBuffer, decode
from jobmanager.scheduling.slot import Slot
from slotyard.manifests.model import NOBODY
from slotyard.resources import GPUS, MEMORY, VCORE

SAVE_SECONDS: Final = 15.0
"""How often a tab is saved while nothing changes, and so how much of its readings a crash can lose."""
_SAVES_PER_TICK: Final = 50


@dataclass(slots=True)
class _Meter:
    """One allocation. A pod's has a slot for each container."""

    tab: PayerTab
    rate: Consumption
    slots: dict[Slot, tuple[float, int] | None] = field(default_factory=dict)
    """Each with the CPUs and bytes that it last used."""
    is_shared: bool = False
    """It has had several at once."""
    timed_until: float = -inf
    made_up_until: float = -inf


class Accountant:
    def __init__(self, rm: RMProxy, journal: JournalBuffer, epoch: int) -> None:
        self.now = Now(0, 0)
        """Whoever hears of time sets it."""
        self.applier_of: Callable[[Allocation], str] = lambda allocation: ""
        """Who applied the manifest of a pod's allocation, if that is known."""
        self._journal = journal
        self._changed = rm.note_changes()
        self._sheets = Sheets(journal, epoch)
        self._meters: dict[Allocation, _Meter] = {}
        self._payers: dict[Payer, PayerTab] = {}
        self._jobs: dict[JobId, JobTab] = {}
        self._urgent: dict[Tab, None] = {}
        """They go into the next commit."""
        self._due: OrderedDict[Tab, float] = OrderedDict()
        """Those that hold something, the longest unsaved first."""
        self._in_flight = False
        """So that copies do not pile up while the journal's disk is full."""
        journal.before_commit = self._save_urgent

    def job_added(self, graph: ExecutionGraph) -> None:
        self._jobs[graph.id] = JobTab(graph, self._journal, self.now)

    def job_ended(self, job: JobId) -> None:
        tab = self._jobs.pop(job)
        tab.erase()
        self._urgent.pop(tab, None)
        self._due.pop(tab, None)

    def slot_added(self, slot: Slot) -> None:
        if slot.allocation and (meter := self._follow(slot.allocation)):
            meter.slots[slot] = None
            meter.is_shared |= len(meter.slots) > 1
            self._change(self._jobs[slot.job], None, meter.rate)

    def slot_freed(self, slot: Slot) -> None:
        """Call after its allocation is released, so that the payer's tab stops when the job's does."""
        if slot.allocation and (meter := self._meter_of(slot)):
            del meter.slots[slot]
            self._change(self._jobs[slot.job], meter.rate, None)
            slot.allocation.used = _used_in(meter)
            self._follow(slot.allocation)

    def hear(self, slot: Slot, use: SlotUse) -> None:
        """Takes what a slot has used since its node last told."""
        if not (slot.allocation and (meter := self._meter_of(slot))):
            return
        now, job = self.now, self._jobs[slot.job]
        start, amounts = now.wall - use.seconds, _amounts_of(use, meter.rate)
        job.accrue(now)
        job.add(amounts, start, now.wall)
        job.note_peak(use.peak_memory)
        if meter.is_shared and use.seconds:
            # A pod's containers share one grant, which counts once however many of them are measured.
            fresh = min(max(now.steady - meter.timed_until, 0) / use.seconds, 1)
            amounts = _amounts_of(use, meter.rate, fresh)
            meter.timed_until = now.steady
        meter.tab.add(amounts, start, now.wall)
        if use.memory is not None:
            meter.slots[slot] = (use.cpus, use.memory)
            slot.allocation.used = _used_in(meter)

    def ran_on(self, slot: Slot, until: float) -> None:
        """A node tells until when a slot worked while there was no JobManager. Only that time is counted."""
        if meter := self._meter_of(slot):
            job = self._jobs[slot.job]
            job.make_up(meter.rate, -inf, until)
            meter.tab.make_up(meter.rate, meter.made_up_until, until)
            meter.made_up_until = max(meter.made_up_until, until)
            self._urgent[job] = self._urgent[meter.tab] = None

    def charge(self, allocation: Allocation, user: str = "") -> str:
        """Begins to count it, for this user or else its own, unless it is counted. Returns who pays."""
        meter = self._follow(allocation, user)
        return meter.tab.payer.user if meter else user

    def settle(self) -> None:
        """Takes in what the core has granted, resized and released."""
        while self._changed:
            self._follow(self._changed.popitem()[0])

    def restore(
        self, latest: Iterable[bytes], jobs: Mapping[str, bytes], graphs: Iterable[ExecutionGraph]
    ) -> None:
        """Call once all allocations are back. `latest` are the sheets of the last days."""
        self.settle()
        for sheet in (decode(data, Sheet) for data in latest):
            tab = self._payers.get(sheet.payer)
            if tab and sheet.through > (tab.missed[0] if tab.missed else 0):
                tab.missed = (sheet.through, self.now.wall)
        for graph in graphs:
            if data := jobs.get(str(graph.id)):
                stored, job = decode(data, StoredJobUsage), self._jobs[graph.id]
                graph.usage, job.missed, job.is_stored = stored.usage, (stored.through, self.now.wall), True
        # Unsaved, they keep their old times, should this JobManager also end before the nodes are back.
        self._due.update(dict.fromkeys(self._urgent, self.now.steady + SAVE_SECONDS))
        self._urgent.clear()

    def tick(self) -> None:
        if self._in_flight:
            return
        for _ in range(_SAVES_PER_TICK):
            tab, due = next(iter(self._due.items()), (None, inf))
            if tab is None or due > self.now.steady:
                break
            self._save(tab)
            if not self._in_flight:
                self._in_flight = True
                self._journal.after_commit(self._saved)

    def save_all(self, now: Now) -> None:
        """Before an orderly stop."""
        self.now = now
        self._urgent.update(dict.fromkeys(self._due))

    def unsaved_sheets(self, now: Now) -> list[Sheet]:
        """As of now. Each replaces the journal's of the same key."""
        self.now = now
        self.settle()
        for tab in self._payers.values():
            tab.accrue(now)
        return list(self._sheets.copies())

    def _meter_of(self, slot: Slot) -> _Meter | None:
        meter = self._meters.get(slot.allocation) if slot.allocation else None
        return meter if meter and slot in meter.slots else None

    def _follow(self, allocation: Allocation, user: str = "") -> _Meter | None:
        meter, rate = self._meters.get(allocation), _rate_of(allocation) if allocation.live else None
        if meter is None:
            if rate:
                meter = self._meters[allocation] = _Meter(self._tab_for(allocation, user), rate)
                self._change(meter.tab, None, rate)
            return meter
        if rate != meter.rate:
            for tab in (meter.tab, *[self._jobs[slot.job] for slot in meter.slots]):
                self._change(tab, meter.rate, rate)
        if rate is None:
            del self._meters[allocation]
            return None
        meter.rate = rate
        return meter

    def _tab_for(self, allocation: Allocation, user: str) -> PayerTab:
        application = allocation.application
        if not user and application.user == NOBODY:
            user = self.applier_of(allocation)
        payer = Payer(application.queue.path, user or application.user)
        if payer not in self._payers:
            self._payers[payer] = PayerTab(payer, self._sheets, self.now)
        return self._payers[payer]

    def _change(self, tab: Tab, old: Consumption | None, new: Consumption | None) -> None:
        tab.change(old, new, self.now)
        self._urgent[tab] = None

    def _save_urgent(self) -> None:
        self.settle()
        while self._urgent:
            self._save(next(iter(self._urgent)))

    def _save(self, tab: Tab) -> None:
        tab.accrue(self.now)
        tab.save()
        self._urgent.pop(tab, None)
        self._due.pop(tab, None)
        if tab.rate.seconds:
            self._due[tab] = self.now.steady + SAVE_SECONDS
        elif isinstance(tab, PayerTab):
            del self._payers[tab.payer]

    def _saved(self, _: Now) -> None:
        self._in_flight = False


def _rate_of(allocation: Allocation) -> Consumption:
    asked, has = allocation.requested, allocation.in_force
    return Consumption(
        seconds=1,
        cpus_requested=asked[VCORE] / 1000,
        gpus_requested=asked[GPUS] / 1000,
        memory_requested=float(asked[MEMORY]),
        cpus_granted=has[VCORE] / 1000,
        gpus_granted=has[GPUS] / 1000,
        memory_granted=float(has[MEMORY]),
    )


def _amounts_of(use: SlotUse, rate: Consumption, share: float = 1) -> Consumption:
    """`share` is the part of the grant that is set against this use."""
    return Consumption(
        cpu_timed=use.cpu_timed,
        cpus_used=use.cpu_seconds,
        cpus_usable=rate.cpus_granted * use.cpu_timed * share,
        memory_timed=use.memory_timed,
        memory_used=use.byte_seconds,
        memory_usable=rate.memory_granted * use.memory_timed * share,
        memory_used_of_usable=use.byte_seconds if rate.memory_granted else 0,
    )


def _used_in(meter: _Meter) -> tuple[float, int] | None:
    known = [each for each in meter.slots.values() if each]
    return (sum(cpus for cpus, _ in known), sum(memory for _, memory in known)) if known else None
