"""All of a node's slots: carries out the JobManager's instructions, and accounts for what the node holds."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import structlog

from slotyard.daemon import first_to_end
from slotyard.errors import Refused
from slotyard.files import remove_tree
from slotyard.runner.channel import Detail
from slotyard.runner.exchange.messages import Event
from slotyard.states import Reason
from slotyard.wire.log_pages import read_page
from slotyard.wire.v1 import calls_pb2, jobs_pb2
from slotyard.wire.v1 import taskmanagers_pb2 as pb
from slotyard.wire.values import resources_from_wire, resources_to_wire, seconds_of
from taskmanager import trial
from taskmanager.data.plane import DataPlane
from taskmanager.data.runner_link import RunnerLink
from taskmanager.health import Health
from taskmanager.job_files import JobFiles
from taskmanager.keepers import Keepers
from taskmanager.launch import NodeFacts, make_launch, size_variables
from taskmanager.limits.enforcement import Enforcement
from taskmanager.limits.guard import Guard, Terms
from taskmanager.limits.survey import Surveyor
from taskmanager.outbox import Outbox
from taskmanager.owned_files import OwnedFiles
from taskmanager.ports import PortLeases
from taskmanager.slot import Slot
from taskmanager.slot_table import Callee, Deployment
from taskmanager.transfers import Reporter
from taskmanager.uplink import Uplink

log = structlog.get_logger()


class _Description(NamedTuple):
    vertex: jobs_pb2.Vertex
    devices: Sequence[str]


class Slots:
    def __init__(
        self,
        node: NodeFacts,
        jobs_root: Path,
        keepers: Keepers,
        uplink: Uplink,
        ports: PortLeases,
        enforcement: Enforcement,
        data: DataPlane,
    ) -> None:
        self.outbox = Outbox()
        self.journal_id = ""
        self.address = ""
        """Where other nodes reach this one."""
        self._ports = ports
        self._data = data
        self._node = node
        self._jobs_root = jobs_root
        self._keepers = keepers
        self._uplink = uplink
        self._slots: dict[int, Slot] = {}
        self._enforcement = enforcement
        self._descriptions: dict[int, _Description] = {}
        self._foreign_gpus: list[str] = []
        self._files: dict[int, JobFiles] = {}
        self._emptied = asyncio.Event()
        self._duties: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._declined: set[int] | None = None
        """Set while the node is leaving: the slots that it has been given since."""
        areas = [node.slots_directory, jobs_root, data.store.root]
        self._health = Health(
            node.name, areas, bool(node.accounts), lambda fault: self.outbox.put(pb.ReportItem(fault=fault))
        )
        self._spawn(self._health.watch(lambda: bool(self._slots), self._try_launch))
        self._surveyor = Surveyor(self._slots)
        self._spawn(self._surveyor.run())

    @property
    def allocations(self) -> list[int]:
        return [*self._slots, *(self._declined or ())]

    def take_uses(self) -> list[pb.SlotUse]:
        """What the slots have used since the last time. It adds up while the JobManager is away."""
        now, slots = monotonic(), self._slots.values() if self.outbox.connected else ()
        return [use for slot in slots if (use := slot.guard.meter.take(slot.id, now))]

    def devices(self) -> set[str]:
        """The GPUs that slots hold."""
        return {device for each in self._descriptions.values() for device in each.devices}

    def set_foreign_gpus(self, ids: list[str]) -> None:
        self._foreign_gpus = ids
        self.outbox.put(pb.ReportItem(foreign_gpus=pb.ForeignGpus(ids=ids)))

    async def until_failure(self) -> None:
        """Raises the error of the first duty that has a bug."""
        await self._failure

    def stored_jobs(self) -> list[int]:
        with suppress(OSError):
            return [int(name) for name in os.listdir(self._jobs_root / self.journal_id) if name.isdecimal()]
        return []

    def partition_jobs(self) -> list[int]:
        return self._data.store.jobs()

    def open_account(self) -> None:
        held = [slot.held() for slot in self._slots.values()]
        self.outbox.start_over(held, self._foreign_gpus, self._health.fault)
        if self._declined is not None:
            self.outbox.put(pb.ReportItem(stopping=True))
        for slot in self._slots.values():
            slot.repeat_running()

    def obey(self, instruction: pb.Instruction) -> None:
        match instruction.WhichOneof("item"):
            case "submit_tasks":
                self._submit(instruction.submit_tasks)
            case "cancel_tasks" if slot := self._slots.get(instruction.cancel_tasks.allocation):
                cancel = instruction.cancel_tasks
                reason, message = cancel.reason or Reason.CANCELED, cancel.message or "cancelled"
                slot.cancel(set(cancel.subtasks), cancel.stop_running, reason, message)
            case "free_slot" if slot := self._slots.get(instruction.free_slot):
                slot.release()
            case "free_slot":
                self._ports.release(instruction.free_slot)
                self.outbox.put(pb.ReportItem(freed=instruction.free_slot))
            case "resize_slot":
                self._spawn(self._resize(instruction.resize_slot))
            case "set_time_limit" if slot := self._slots.get(instruction.set_time_limit.allocation):
                slot.set_time_limit(instruction.set_time_limit.seconds)
            case "slot_event" if slot := self._slots.get(instruction.slot_event.allocation):
                slot.tell(Event(instruction.slot_event.attempt, instruction.slot_event.data))
            case "lease_port":
                self.outbox.put(pb.ReportItem(port_leased=self._lease_port(instruction.lease_port)))
            case "fetch_logs":
                self._spawn(self._deliver_logs(instruction.fetch_logs))
            case "forget_job":
                self._spawn(asyncio.to_thread(remove_tree, self._job_directory(instruction.forget_job)))
                self._release_partitions(pb.ReleasePartitions(job=instruction.forget_job, all=True))
            case "peer":
                self._data.peers.learn(instruction.peer)
            case "release_partitions":
                self._release_partitions(instruction.release_partitions)

    async def discard(self) -> None:
        """Kills everything and reports none of it: the JobManager has given these slots up."""
        await self._release_all(at_once=True)
        await self._data.store.clear()
        self._ports.release_all()
        self.outbox.clear()

    async def leave(self, grace: float) -> None:
        """Stops the tasks, takes no more, and tells the JobManager."""
        self._declined = set()
        # Before anything is freed: a gang that was granted the room would have to start again.
        self.outbox.put(pb.ReportItem(stopping=True))
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await self._release_all(at_once=False)
        await self._release_all(at_once=True)
        self.outbox.put(pb.ReportItem(leaving=True))

    async def close(self) -> None:
        self._ports.release_all()
        for duty in self._duties:
            duty.cancel()
        await asyncio.gather(*self._duties, return_exceptions=True)

    async def _resize(self, order: pb.ResizeSlot) -> None:
        granted, refusal = resources_from_wire(order.granted), ""
        if slot := self._slots.get(order.allocation):
            vertex = self._descriptions[slot.id].vertex
            refusal = await slot.guard.resize(granted, order.unlimited_cpu, slot)
            granted = slot.guard.granted
            slot.set_variables(size_variables(vertex, granted))
        answer = pb.SlotResized(
            allocation=order.allocation,
            generation=order.generation,
            granted=resources_to_wire(granted),
            refusal=refusal,
        )
        self.outbox.put(pb.ReportItem(slot_resized=answer))

    def _release_partitions(self, release: pb.ReleasePartitions) -> None:
        store = self._data.store
        if not release.all:
            partitions = list(zip(release.edges, release.indexes, release.attempts, strict=True))
            self._spawn(asyncio.to_thread(store.delete, release.job, partitions))
        elif aside := store.set_aside(release.job):
            self._spawn(asyncio.to_thread(remove_tree, aside))

    def _lease_port(self, allocation: int) -> pb.PortLeased:
        try:
            port = self._ports.lease(allocation)
        except Refused as error:
            return pb.PortLeased(allocation=allocation, address=self.address, error=str(error))
        if allocation in self._slots:
            self._ports.keep(allocation)
        return pb.PortLeased(allocation=allocation, port=port, address=self.address)

    def _submit(self, submit: pb.SubmitTasks) -> None:
        subtasks, attempts = submit.subtasks[:], submit.attempts[:]
        slot = self._slots.get(submit.allocation)
        if self._declined is not None and submit.HasField("slot"):
            # Returned now, its tasks would only be sent here again. They go back when the node has left.
            self._declined.add(submit.allocation)
            return
        if slot is None and submit.HasField("slot"):
            slot = self._open(submit.allocation, submit.slot)
        if slot is None:
            return  # It has been freed or declined, and the report of that returns these tasks.
        if slot.runs_dataflow:
            self._data.store.admit(slot.files.job, slot.files.account)
        callees = [
            Callee(each.code, each.blobs[:]) for each in map(calls_pb2.Callee.FromString, submit.callees)
        ]
        positions = submit.callee[:] or [0] * len(subtasks)
        slot.submit(
            Deployment(list(zip(subtasks, attempts, submit.arguments[:], positions, strict=True)), callees)
        )

    def _open(self, allocation: int, descriptor: pb.SlotDescriptor) -> Slot:
        job, vertex = descriptor.job, jobs_pb2.Vertex.FromString(descriptor.vertex)
        if job not in self._files:
            self._files[job] = self._new_files(job, descriptor.user, allocation)
        files = self._files[job]
        files.slots += 1
        self._ports.keep(allocation)
        self._descriptions[allocation] = _Description(vertex, descriptor.devices[:])
        slot = self._make_slot(allocation, descriptor, vertex, files, self.outbox, self._health.examine)
        self._slots[allocation] = slot
        self._surveyor.slot_opened()
        self._spawn(self._run(slot))
        return slot

    def _make_slot(
        self,
        allocation: int,
        descriptor: pb.SlotDescriptor,
        vertex: jobs_pb2.Vertex,
        files: JobFiles,
        outbox: Outbox,
        examine: Callable[[Detail], None],
    ) -> Slot:
        enforcer = self._enforcement.for_slot(allocation)
        launch = make_launch(allocation, vertex, descriptor, enforcer.files, files, self._node)
        terms = Terms(
            Path(launch.slot_directory), vertex.memory_max, descriptor.unlimited_cpu, bool(launch.python)
        )
        guard = Guard(enforcer, resources_from_wire(descriptor.granted), terms, files.hand_over)
        time_limit = descriptor.time_limit or seconds_of(vertex.ending.time_limit)
        relay = partial(outbox.put_event, allocation)
        link = partial(RunnerLink, self._data.switch, files.job, relay) if vertex.calls.dataflow else None
        reporter = Reporter(launch, files, outbox, self._node.sweep, examine)
        upload = vertex.surroundings.upload
        terminal = None
        if vertex.command.terminal:
            from taskmanager.terminal import Terminal

            terminal = Terminal(files.job, self._uplink)
        return Slot(launch, upload, time_limit, files, guard, self._keepers, outbox, reporter, link, terminal)

    async def _try_launch(self) -> str:
        descriptor, outbox = trial.descriptor(), Outbox()
        directory = self._node.slots_directory / str(trial.ALLOCATION)
        files = JobFiles(self.journal_id, 0, directory, directory, self._uplink)
        vertex = jobs_pb2.Vertex.FromString(descriptor.vertex)
        try:
            slot = self._make_slot(trial.ALLOCATION, descriptor, vertex, files, outbox, lambda detail: None)
            return await trial.run(slot, outbox)
        finally:
            remove_tree(directory)

    def _new_files(self, job: int, user: str, first_slot: int) -> JobFiles:
        cache = self._node.slots_directory / f"job-{job}-{first_slot}"
        common = (self.journal_id, job, self._job_directory(job), cache, self._uplink)
        if accounts := self._node.accounts:
            return OwnedFiles(*common, user=user, accounts=accounts, keepers=self._keepers)
        return JobFiles(*common)

    async def _run(self, slot: Slot) -> None:
        try:
            watch = slot.guard.watch(slot, partial(self.outbox.put_shortage, slot.id))
            await first_to_end(slot.run(), watch, *([slot.terminal.serve()] if slot.terminal else ()))
        finally:
            await slot.guard.close()
        if os.path.exists(left := self._node.slots_directory / str(slot.id)):
            await asyncio.to_thread(remove_tree, left)
        del self._slots[slot.id], self._descriptions[slot.id]
        self._ports.release(slot.id)
        if use := slot.guard.meter.take(slot.id, monotonic()):
            self.outbox.put(pb.ReportItem(slot_use=use))
        self.outbox.put(pb.ReportItem(freed=slot.id))
        self._emptied.set()
        slot.files.slots -= 1
        if not slot.files.slots:
            self._data.store.drop_if_empty(slot.files.job)
            await self._files.pop(slot.files.job).close()

    async def _release_all(self, at_once: bool) -> None:
        for slot in self._slots.values():
            slot.release(at_once)
        while self._slots:
            self._emptied.clear()
            await self._emptied.wait()

    async def _deliver_logs(self, fetch: pb.FetchLogs) -> None:
        directory = str(self._job_directory(fetch.job) / "logs")
        try:
            page = await asyncio.to_thread(read_page, directory, fetch)
        except OSError as error:
            # The JobManager tells the reader that the node did not answer.
            log.warning("logs_unreadable", job=fetch.job, cause=str(error))
        else:
            await self._uplink.deliver_logs(page)

    def _job_directory(self, job: int) -> Path:
        return self._jobs_root / self.journal_id / str(job)

    def _spawn(self, duty: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(duty)
        self._duties.add(task)
        task.add_done_callback(self._duty_ended)

    def _duty_ended(self, task: asyncio.Task[None]) -> None:
        self._duties.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)
