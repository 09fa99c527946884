"""Starts a TaskManager, and stops it with its tasks."""

import asyncio
import math
import os
import platform
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Final

import psutil
import structlog

from slotyard import __version__
from slotyard.daemon import first_to_end
from slotyard.durations import format_duration
from slotyard.errors import ClusterUnavailable, SlotyardError
from slotyard.files import lock_state_directory, remove_tree
from slotyard.resources import Resources
from slotyard.slurm_job import SlurmJob, slurm_job
from slotyard.wire import PROTOCOL
from slotyard.wire.access import Access, access_file, find_access
from slotyard.wire.v1 import jobs_pb2
from slotyard.wire.v1 import taskmanagers_pb2 as pb
from slotyard.wire.values import resources_to_wire
from taskmanager.accounts import Accounts
from taskmanager.connection import Connection
from taskmanager.data.plane import DataPlane
from taskmanager.data.service import DataService
from taskmanager.data_port import Addresses, DataPort
from taskmanager.gpus import find_gpus, watch_foreign
from taskmanager.keepers import Keepers
from taskmanager.launch import NodeFacts
from taskmanager.lifetime import Lifetime
from taskmanager.limits.enforcement import Enforcement, choose_enforcement
from taskmanager.offer import make_offer
from taskmanager.ports import PortLeases, ephemeral_ports, format_port_range, overlap
from taskmanager.premises import check_access_file, secure_premises
from taskmanager.slots import Slots
from taskmanager.slurm import ask_slurm
from taskmanager.sweep import Sweep
from taskmanager.uplink import Uplink

log = structlog.get_logger()

_TIMER_SLACK: Final = 0.01
"""The loop's timers count whole milliseconds, so one may fire early."""
_FAREWELL_SECONDS: Final = 1.5


@dataclass(frozen=True, slots=True)
class Settings:
    name: str
    state_dir: Path
    declared: Mapping[str, int]
    """The resources that flags name. CPUs and memory that they leave out are found."""
    labels: Mapping[str, str]
    addresses: Addresses
    port_range: range
    log_limit: int
    access_file: Path | None
    address: str | None
    enforcement: str = "auto"
    """Or "cgroups", or "watchdog"."""
    gpus: int | None = None
    gpu_type: str | None = None
    lifetime: float = math.inf
    give_up_after: float = math.inf
    run_as_user: bool = False
    allow_root: bool = False


@dataclass(frozen=True, slots=True)
class _Given:
    offer: Resources
    gpus: Sequence[jobs_pb2.Gpu]
    lifetime: Lifetime
    sweep: Sweep


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    if settings.run_as_user:
        settings = replace(settings, state_dir=secure_premises(settings.state_dir))
        check_access_file(access_file(settings.access_file))
    state_dir = settings.state_dir
    lock_state_directory(state_dir, "TaskManager", "stop it, or give this one another --name or --state-dir")
    given = await _find_given(settings, stop)
    enforcement = choose_enforcement(settings.enforcement)
    try:
        if given:
            await _serve(settings, given, enforcement, stop)
    finally:
        enforcement.close()
    log.info("taskmanager_stopped", node=settings.name)


async def _find_given(settings: Settings, stop: asyncio.Event) -> _Given | None:
    """None if it is stopped while it waits for Slurm."""
    end, job, grant = monotonic() + settings.lifetime, slurm_job(os.environ), None
    gpus = find_gpus(settings.gpus, settings.gpu_type)

    async def ask(job: SlurmJob) -> None:
        nonlocal grant
        grant = await ask_slurm(job)

    if job:
        await first_to_end(ask(job), stop.wait())
    if stop.is_set():
        return None
    sweep = Sweep(in_slurm=job is not None)
    sweep.listen()
    lifetime = Lifetime.until(min(end, grant.ends_at) if grant else end)
    return _Given(make_offer(settings.declared, grant), gpus, lifetime, sweep)


async def _serve(settings: Settings, given: _Given, enforcement: Enforcement, stop: asyncio.Event) -> None:
    state_dir, gpus = settings.state_dir, given.gpus
    slots_directory, keepers, uplink = state_dir / "slots", Keepers(state_dir, enforcement.homes), Uplink()
    await keepers.start(slots_directory)
    remove_tree(slots_directory)
    for private in (slots_directory, state_dir / "jobs"):
        private.mkdir(mode=0o700, exist_ok=True)
        private.chmod(0o711 if settings.run_as_user else 0o700)
    accounts = Accounts(settings.allow_root) if settings.run_as_user else None
    data = DataPlane(settings.name, state_dir / "partitions", lambda: uplink.token, settings.run_as_user)
    node = NodeFacts(
        settings.name, slots_directory, settings.log_limit, bool(gpus), data.store, given.sweep, accounts
    )
    data_port = DataPort(settings.addresses, state_dir, DataService(data.switch), lambda: uplink.token)
    slots = Slots(node, state_dir / "jobs", keepers, uplink, _port_leases(settings), enforcement, data)
    try:
        await data_port.listen(_access_so_far(settings))
        connection = Connection(
            lambda: _find_access(settings),
            _registration(settings, given, enforcement.name),
            settings.addresses.advertised_host,
            slots,
            uplink,
            data_port,
            given.lifetime,
        )
        log.info("taskmanager_started", node=node.name, offer=str(given.offer), data_port=data_port.port)
        await first_to_end(
            connection.run(),
            slots.until_failure(),
            watch_foreign(gpus, slots.devices, slots.set_foreign_gpus),
            _leave_when_due(stop, given, settings.give_up_after, slots, connection),
        )
    finally:
        await slots.close()
        await uplink.close()
        await data_port.stop()
        await data.close()
        keepers.close()


def _find_access(settings: Settings) -> Access:
    if settings.run_as_user:
        check_access_file(access_file(settings.access_file))
    return find_access(settings.access_file, settings.address)


def _access_so_far(settings: Settings) -> Access | None:
    try:
        return find_access(settings.access_file, settings.address)
    except SlotyardError:
        return None  # The connection waits for the file, or says what is wrong with it.


def _port_leases(settings: Settings) -> PortLeases:
    if overlap(settings.port_range, ephemeral := ephemeral_ports()):
        log.warning(
            "port_range_overlaps_ephemeral",
            port_range=format_port_range(settings.port_range),
            ephemeral=format_port_range(ephemeral),
            advice="an outgoing connection may take a gang's port; give a --port-range outside that range",
        )
    return PortLeases(settings.port_range, settings.name)


async def _leave_when_due(
    stop: asyncio.Event, given: _Given, patience: float, slots: Slots, connection: Connection
) -> None:
    lifetime = given.lifetime
    await first_to_end(stop.wait(), asyncio.sleep(lifetime.left), connection.alone_for(patience))
    given_up = not stop.is_set() and lifetime.left > _TIMER_SLACK
    log.info("leaving", cause="signal" if stop.is_set() else "no JobManager" if given_up else "lifetime")
    if stop.is_set():
        # Only now, or a held outcome could go out first, and its slot be given another task.
        given.sweep.confirm()
    await slots.leave(lifetime.grace)
    connection.leaving = True
    if connection.connected:
        # The JobManager answers by closing the stream, which ends `Connection.run` and so this wait.
        await asyncio.sleep(_FAREWELL_SECONDS)
    elif given_up:
        raise ClusterUnavailable(
            f"gave up after {format_duration(patience)} with no JobManager: "
            f"{connection.last_cause or 'it did not answer'}"
        )


def _registration(settings: Settings, given: _Given, enforcement: str) -> pb.RegisterTaskManagerRequest:
    # The kernel's host name, and no look-up: a resolver can be slow, wrong or outside the cluster.
    fqdn, memory = socket.gethostname(), psutil.virtual_memory()
    return pb.RegisterTaskManagerRequest(
        protocol=PROTOCOL,
        location=pb.Location(
            resource_id=settings.name,
            fqdn=settings.addresses.advertised_host or fqdn,
            host=fqdn.partition(".")[0],
        ),
        hardware=jobs_pb2.Hardware(
            cpu_cores=os.cpu_count() or 0,
            physical_memory=memory.total,
            free_memory=memory.available,
            platform=f"{platform.system()} {platform.machine()}",
        ),
        slots=resources_to_wire(given.offer),
        labels=settings.labels,
        incarnation=secrets.token_hex(8),
        directory=str(settings.state_dir / "jobs"),
        gpus=given.gpus,
        enforcement=enforcement,
        version=__version__,
        python=platform.python_version(),
    )
