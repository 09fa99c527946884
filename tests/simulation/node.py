"""A TaskManager: the production slot table and fence, with tasks that take time, fail and stop slowly."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from jobmanager.execution.attempt import Detail
from jobmanager.scheduling import events
from jobmanager.scheduling.gateway import ResizeSlot, SubmitTasks
from slotyard.errors import ClusterUnavailable
from slotyard.resources import MEMORY, Resources
from taskmanager.slot import STALL_SECONDS
from taskmanager.slot_table import SlotState
from tests.simulation.network import LOST, Link
from tests.simulation.timeline import Signal
from tests.unit.jobmanager.streams import StreamNode

_POLL_SECONDS = 0.4
"""How often a task that waits for others looks again."""


class Hello(NamedTuple):
    instance: str
    epoch: int
    stream: int
    partitions: list


class Node(StreamNode):
    process = link = None
    fault = ""
    """What its own probe has found."""
    launches = True

    def restart(self):
        if self.process:
            self.process.kill()
        self.process, self.link, self.latest_epoch = self.world.new_process(self.name), None, 0
        super().restart()
        self.process.create_task(self._stay_connected())

    def disconnect(self):
        if self.link:
            self.link.close(self.process)
            self._broken.set()
        self.gateway = self.link = None
        self.outbound.clear()

    def discard(self):
        super().discard()
        self._stopping, self._announced, self._unlaunched = {}, {}, set()

    def account(self):
        return replace(super().account(), fault=self.fault)

    @property
    def given_up(self):
        return self.fence.instance_id in self.world.record.given_up

    @property
    def _is_lost(self):
        return not self.world.is_registered(self.fence.instance_id)

    def hear(self, epoch, serial, acknowledged, instructions):
        try:
            self.fence.check(epoch)
        except ClusterUnavailable:
            self.world.count(self.name, "fenced message", epoch)
            self.disconnect()
            return
        self.world.record.obeys(self, epoch)
        self._unanswered = 0
        for outcomes in acknowledged:
            self.kept.pop(outcomes, None)
        for instruction in instructions:
            self.world.note(self.name, "obeys", instruction)
            self._obey(instruction)
        self.follows = serial
        self._carry_on()

    def send(self):
        if self.link and self.outbound:
            self.link.send(self.process, self.link.server.hear, self.name, list(self.outbound))
        self.outbound.clear()

    def end(self, allocation, detail=None, seconds=0.001, value=b""):
        slot = self.slots[allocation]
        task, plan = slot.running, self.world.plans[slot.job]
        if task and plan.dataflow and self._is_lost and not detail:
            return  # The model of a flow's files has no place for two attempts that overlap.
        if task and (detail := self._stopping.pop(allocation, detail)):
            self.return_queue(allocation)
        super().end(allocation, detail, seconds, value if plan.dataflow else None)
        if task and not slot.running and allocation not in self._unlaunched:
            self.world.record.ended(self, slot.job, task, detail)

    def set_fault(self, fault):
        self.fault = fault
        self.outbound.append(events.Fitness(fault))
        self.send()

    def leave(self):
        self.outbound.append(events.Stopping())
        for allocation, slot in list(self.slots.items()):
            if slot.tasks.state is SlotState.ACTIVE:
                slot.tasks.transition(SlotState.RELEASING)
            self.return_queue(allocation)
            self.end(allocation, Detail("node-lost", "shut down"))
            self._free(allocation)
        self.outbound.append(events.Leaving())
        self.send()

    async def _stay_connected(self):
        world, process, pause = self.world, self.process, 0.05
        while True:
            await asyncio.sleep(pause)
            manager, pause = await world.find_manager(), min(pause * 2, 1)
            terms = await world.network.request(process, manager, manager.register, self.registration())
            if terms and terms is not LOST and self._take_up(*terms):
                # The channel may have reconnected since, and its address may lead elsewhere.
                self._open(manager if world.chance.random() < 0.8 else await world.find_manager())
                await self._broken
                pause = 0.05

    def _take_up(self, journal, instance, epoch):
        try:
            stale = self.fence.take_up(journal, instance, epoch)
        except ClusterUnavailable:
            self.world.count(self.name, "fenced registration", epoch)
            return False
        if stale:
            if self.slots:
                self.world.count(self.name, "stale slots", list(self.slots))
            self.discard()
        return True

    def _open(self, manager):
        self.link = self.gateway = link = Link(self.world.network, self.process, manager)
        link.on_close[self.process] = self.disconnect
        self._broken, self.follows, self._unanswered = Signal(), 0, 0
        if self.kept:
            self.world.count(self.name, "repeated outcomes", list(self.kept))
        hello = Hello(
            self.fence.instance_id,
            self.fence.epoch,
            self.fence.stream,
            sorted({key[0] for key in self.partitions}),
        )
        link.send(self.process, manager.open_control, link, self, hello, self.account())
        self.outbound.clear()
        for allocation, slot in self.slots.items():
            if slot.running and self._announced.get(allocation) == slot.running:
                self._report_running(allocation)
        self._beat(link)

    def _beat(self, link):
        if link is not self.link:
            return
        if self._unanswered > 6:
            self.disconnect()
            return
        self._unanswered += 1
        self.heartbeat()
        self.send()
        self.process.later(self.world.heartbeat_timeout / 6, self._beat, link)

    def _obey(self, instruction):
        slot = self.slots.get(getattr(instruction, "allocation", 0))
        if isinstance(instruction, ResizeSlot) and slot and self._memory_is_in_use(slot, instruction):
            slot.granted = Resources({**instruction.granted, MEMORY: slot.granted[MEMORY]})
            answer = instruction.allocation, instruction.generation, slot.granted, "its memory is in use"
            self.outbound.append(events.SlotResized(*answer))
        else:
            super()._obey(instruction)
        if isinstance(instruction, ResizeSlot) or (isinstance(instruction, SubmitTasks) and instruction.slot):
            self.world.record.check_holdings()

    def _memory_is_in_use(self, slot, order):
        return order.granted[MEMORY] < slot.granted[MEMORY] and self.world.chance.random() < 0.3

    def _carry_on(self):
        for allocation, slot in list(self.slots.items()):
            if slot.running:
                continue
            if slot.tasks.state is SlotState.ACTIVE:
                self.start(allocation)
            elif allocation not in self._stopping:
                self._free(allocation)
        self.send()

    def _later(self, seconds, allocation, action, *arguments):
        """Unless the slot or its task has gone by then."""
        slot = self.slots[allocation]
        task = slot.tasks.queued[0] if slot.running else None

        def due():
            if self.slots.get(allocation) is slot and (
                not task or (slot.running and slot.tasks.queued[0] == task)
            ):
                action(allocation, *arguments)
                self._carry_on()

        self.process.later(seconds, due)

    def _started(self, allocation):
        slot, chance = self.slots[allocation], self.world.chance
        self._unlaunched.discard(allocation)
        if not self.launches:
            self.world.count(self.name, "failed launch", slot.job, slot.running)
            self.world.record.harmed.add(slot.job)
            self._unlaunched.add(allocation)
            self._stopping[allocation] = Detail("launch-failed", "it cannot start", unstarted=True)
            self._later(0.05, allocation, self.end, self._stopping[allocation])
            return
        self.world.record.started(self, slot.job, slot.running)
        seconds = self.world.record.habit(slot.job).seconds * chance.choice([0.1, 0.5, 1, 1, 3])
        self._later(seconds, allocation, self._work, seconds)
        if seconds > STALL_SECONDS or self.world.plans[slot.job].dataflow:
            self._later(STALL_SECONDS, allocation, self._stalled)

    def _stalled(self, allocation):
        self.return_queue(allocation)
        self._announce(allocation)
        slot = self.slots[allocation]
        if self.world.record.habit(slot.job).grows and self.world.chance.random() < 0.4:
            self.outbound.append(events.MemoryShort(allocation, slot.granted[MEMORY]))

    def _announce(self, allocation):
        if self._announced.get(allocation) != (running := self.slots[allocation].running):
            self._announced[allocation] = running
            self._report_running(allocation)

    def _work(self, allocation, seconds):
        slot, world = self.slots[allocation], self.world
        task, habit, detail = slot.running, world.record.habit(slot.job), None
        if not world.calm and world.chance.random() < habit.failures:
            world.count(self.name, "task failure", slot.job, task[0])
            world.record.harmed.add(slot.job)
            detail = Detail("exit-code", "exit code 1", 1)
            if habit.grows:
                detail = Detail("out-of-memory", "it ran out of memory", memory_limit=slot.granted[MEMORY])
        elif self.is_streaming(allocation) and not self._is_lost:
            self.start(allocation)
        if slot.running == task:
            self.end(allocation, detail, seconds)
        if slot.running == task:
            self._later(_POLL_SECONDS, allocation, self._work, seconds)

    def _stop(self, allocation, detail):
        if allocation not in self._stopping:
            self._stopping[allocation] = detail
            self.return_queue(allocation)
            self._announce(allocation)
            self._later(self.world.chance.choice([0.001, 0.05, 1]), allocation, self.end, detail)

    def _release(self, allocation):
        if self.slots[allocation].running:
            self._stop(allocation, Detail("node-lost", "shut down"))
        else:
            self._stopping[allocation] = None
            self._later(self.world.chance.choice([0.001, 0.05, 0.5]), allocation, self._stopping.pop)
