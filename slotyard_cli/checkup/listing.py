"""Checks what the JobManager says of itself and its nodes: states, versions, clocks and enforcement."""

import platform
from collections.abc import Iterator, Sequence
from shlex import quote
from typing import Final

from slotyard import __version__
from slotyard.durations import format_duration
from slotyard.wire.access import is_loopback
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard_cli.checkup.findings import Finding, Level

PYTHON: Final = platform.python_version()
ADVERTISE: Final = "start it with --data-host 0.0.0.0 and --advertise HOST, a name that the others can reach"
_SKEW_SECONDS: Final = 10
_SET_CLOCK: Final = "run NTP on both machines, or the times in logs and listings will mislead"
_START_AGAIN: Final = "start `slotyard taskmanager` there again, unless it was meant to go"
_STATES: Final = {
    "SET_ASIDE": (Level.ERROR, "mend what is named; it is tried again by itself"),
    "DISCONNECTED": (Level.ERROR, "check its network and its TaskManager; its tasks are presumed to run on"),
    "STOPPING": (Level.WARNING, _START_AGAIN),
    "DEAD": (Level.WARNING, _START_AGAIN),
}


def check_capacity(nodes: Sequence[pb.Node]) -> Iterator[Finding]:
    if not any(node.state == "ALIVE" for node in nodes):
        fix = "start `slotyard taskmanager` on a machine; if pools start them, see `slotyard providers`"
        if any(node.drain for node in nodes):
            fix = f"resume a drained node, or {fix}"
        yield Finding("nodes", Level.ERROR if nodes else Level.WARNING, "no node takes work", fix)


def check_states(nodes: Sequence[pb.Node]) -> Iterator[Finding]:
    for node in nodes:
        # The check of clocks says that, with its fix.
        warnings = "; ".join(each for each in node.warnings if not each.startswith("its clock"))
        state = node.state.lower().replace("_", " ")
        if node.state == "ALIVE" and not warnings:
            yield Finding("nodes", Level.OK, state, nodes=(node.name,))
            continue
        level, fix = _STATES.get(node.state, (Level.WARNING, "see `slotyard nodes`, and its log"))
        if node.drain and level is Level.WARNING:
            warnings = "; ".join(filter(None, (node.drain, warnings)))
            fix = f"once it may take work again: slotyard resume {quote(node.name)}"
        message = warnings if warnings.startswith(state) else "; ".join(filter(None, (state, warnings)))
        yield Finding("nodes", level, message, fix, (node.name,))


def check_versions(jobmanager: str, nodes: Sequence[pb.Node]) -> Iterator[Finding]:
    if jobmanager != __version__:
        message = f"this client has Slotyard {__version__}, and the JobManager {jobmanager or 'an older one'}"
        yield Finding("versions", Level.WARNING, message, "upgrade the older of the two")
    others = [node for node in nodes if node.version != jobmanager]
    for node in others:
        message = f"Slotyard {node.version or 'of an older release'}, and the JobManager has {jobmanager}"
        yield Finding("versions", Level.WARNING, message, "upgrade the older, and restart it", (node.name,))
    if jobmanager == __version__ and not others:
        yield Finding("versions", Level.OK, f"Slotyard {__version__} everywhere")


def check_own_python(node: pb.Node) -> Finding:
    """For a node that is not known to have this interpreter, and so may run calls in its own."""
    if minor(node.python) == minor(PYTHON):
        return Finding("python", Level.OK, f"its own Python is {minor(PYTHON)}, as here", nodes=(node.name,))
    return Finding(
        "python",
        Level.WARNING,
        f"its own Python is {node.python or 'unknown'}, and this one is {PYTHON}",
        "an Executor or a Flow needs this interpreter at the same path there; commands do not",
        (node.name,),
    )


def check_clocks(ahead: float, doubt: float, nodes: Sequence[pb.Node]) -> Iterator[Finding]:
    """This machine's clock is `ahead` of the JobManager's by so many seconds, give or take `doubt`."""
    wrong = [node for node in nodes if abs(node.clock_skew) > _SKEW_SECONDS]
    for node in wrong:
        yield Finding("clocks", Level.WARNING, f"its {_skew(node.clock_skew)}", _SET_CLOCK, (node.name,))
    if abs(ahead) - doubt > _SKEW_SECONDS:
        yield Finding("clocks", Level.WARNING, f"this machine's {_skew(ahead)}", _SET_CLOCK)
    elif not wrong:
        yield Finding("clocks", Level.OK, f"all within {_SKEW_SECONDS} s of the JobManager's")


def check_enforcement(node: pb.Node) -> Finding:
    if node.enforcement != "watchdog":
        return Finding("enforcement", Level.OK, node.enforcement, nodes=(node.name,))
    return Finding(
        "enforcement",
        Level.WARNING,
        "only a watchdog, which polls memory and does not limit CPUs",
        "give the TaskManager a cgroup that it may write to, as systemd's Delegate=yes does",
        (node.name,),
    )


def check_loopback(nodes: Sequence[pb.Node]) -> Iterator[Finding]:
    """Only a warning, since tunnels may join the machines. The probes find out whether they do."""
    machines = {node.host for node in nodes if not is_loopback(node.host)}
    any_beyond = not all(map(has_loopback_address, nodes))
    for node in filter(has_loopback_address, nodes):
        if len(machines) > 1 or (any_beyond and is_loopback(node.host)):
            message = "its data address is on loopback, and the cluster has other machines"
            yield Finding("network", Level.WARNING, message, ADVERTISE, (node.name,))


def has_loopback_address(node: pb.Node) -> bool:
    return is_loopback(node.data_address.rpartition(":")[0].strip("[]"))


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _skew(seconds: float) -> str:
    direction = "ahead of" if seconds > 0 else "behind"
    return f"clock is {format_duration(round(abs(seconds)))} {direction} the JobManager's"
