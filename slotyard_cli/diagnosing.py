"""The verb doctor."""

import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Final

import typer

from slotyard.client import Client, session_of
from slotyard.errors import ClusterUnavailable, InvalidRequest, PermissionDenied, SlotyardError
from slotyard.wire.access import access_file, find_access
from slotyard.wire.checks import check_name
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard_cli.checkup import listing, reach, verdicts
from slotyard_cli.checkup.findings import Finding, Level, merged
from slotyard_cli.checkup.probes import Probes
from slotyard_cli.flags import AccessFile, Address, Debug, Json
from slotyard_cli.interrupts import aside, interrupt_on_termination
from slotyard_cli.terminal import coloured, counted, plain, print_json

_SAMPLE: Final = 16
_NAMES_SHOWN: Final = 4


def doctor(
    directories: Annotated[
        list[Path] | None,
        typer.Option("--dir", metavar="DIR", help="A directory that nodes should share. [default: this one]"),
    ] = None,
    nodes: Annotated[
        list[str] | None, typer.Option("--node", metavar="NODE", help="Check only this node. Repeatable.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option("--queue", metavar="QUEUE", help="The queue for the probe jobs.")
    ] = None,
    json: Json = False,
    access: AccessFile = None,
    address: Address = None,
    debug: Debug = False,
) -> None:
    """Check reachability, versions, clocks, enforcement and shared directories, and say what to fix.

    It runs a tiny job on each node, or on a sample of a large cluster. The exit status is 1 if something is
    wrong, 3 if no cluster answers, and otherwise 0, even with warnings.

    Example: slotyard doctor --dir /data --node lab5
    """
    for directory in directories or ():
        if not os.path.isdir(directory):
            raise InvalidRequest(f"--dir: {directory} is not a directory on this machine")
    if queue is not None:
        check_name("--queue", queue)
    interrupt_on_termination()
    findings = merged(_examine(access, address, directories or [Path()], nodes or [], queue))
    errors = {each.check for each in findings if each.level is Level.ERROR}
    if json:
        print_json({"ok": not errors, "findings": findings})
    else:
        _print(findings)
    raise typer.Exit(3 if errors & {"access", "jobmanager", "token"} else 1 if errors else 0)


def _examine(
    file: Path | None, address: str | None, directories: list[Path], names: list[str], queue: str | None
) -> Iterator[Finding]:
    try:
        access = find_access(file, address)
    except ClusterUnavailable as error:
        yield _from_error("access", error, "check its owner and mode, or name another with --access")
        return
    yield reach.check_access_file(access_file(file))
    yield from (jobmanagers := reach.check_jobmanagers(access))
    if all(each.level is Level.ERROR for each in jobmanagers):
        return
    with Client(file, address=address, reconnect_timeout=reach.SECONDS) as client:
        try:
            listed, ahead, doubt = aside(partial(_list_nodes, client)).result()
        except PermissionDenied as error:
            yield Finding("token", Level.ERROR, _lines(error)[0], "ask an admin for a new access file")
            return
        except SlotyardError as error:
            yield _from_error("jobmanager", error, "look at its log")
            return
        yield Finding("token", Level.OK, "the JobManager accepts it")
        if unknown := set(names) - {node.name for node in listed.nodes}:
            raise InvalidRequest(f"--node: there is no node {min(unknown)!r}; `slotyard nodes` lists them")
        # Past every early return: a process that exits while a thread is inside OpenSSL can crash.
        dashboard = aside(partial(reach.check_dashboard, access.dashboard, access.ca))
        chosen = [node for node in listed.nodes if not names or node.name in names]
        present = [node for node in chosen if node.state != "DEAD"]
        probed = list(_probe(client, queue, directories, present, bool(names)))
    try:
        yield dashboard.result(2 * reach.SECONDS + reach.DASHBOARD_SECONDS)
    except TimeoutError:
        yield Finding("dashboard", Level.WARNING, "it timed out", "check DNS, and the JobManager's log")
    yield from listing.check_capacity(listed.nodes)
    yield from listing.check_states(chosen)
    yield from listing.check_versions(listed.version, present)
    yield from listing.check_clocks(ahead, doubt, present)
    yield from map(listing.check_enforcement, present)
    yield from probed
    cut_off = {each.nodes for each in probed if (each.check, each.level) == ("network", Level.ERROR)}
    suspects = listing.check_loopback([node for node in listed.nodes if node.state != "DEAD"])
    yield from (
        each for each in suspects if each.nodes not in cut_off and (not names or each.nodes[0] in names)
    )


def _list_nodes(client: Client) -> tuple[pb.ListNodesResponse, float, float]:
    """With the seconds by which this machine's clock is ahead of the JobManager's, and the doubt in that."""
    session, before = session_of(client), time.time()
    listed = session.call(session.jobs.ListNodes, pb.ListNodesRequest(), timeout=2 * reach.SECONDS)
    doubt = (time.time() - before) / 2
    return listed, before + doubt - listed.time.ToMilliseconds() / 1000 if listed.version else 0, doubt


def _probe(
    client: Client, queue: str | None, directories: list[Path], nodes: list[pb.Node], named: bool
) -> Iterator[Finding]:
    sample = [node for node in nodes if node.state == "ALIVE"]
    if len(sample) > _SAMPLE and not named:
        message = f"only a sample is probed: {_SAMPLE} of {len(sample):,} nodes"
        yield Finding("probe", Level.NOT_CHECKED, message, "choose nodes with --node")
        random.shuffle(sample)
        sample = sorted(sample, key=lambda node: node.allocated.cpus >= node.capacity.cpus)[:_SAMPLE]
    with Probes(client, queue) as probes:
        for directory in dict.fromkeys(map(os.path.abspath, directories)) if sample else ():
            try:
                probes.mark(Path(directory))
            except OSError as error:
                message = f"no marker can be written in {directory}: {error.strerror}"
                yield Finding("directory", Level.NOT_CHECKED, message, "name one inside it with --dir")
        reports = probes.run(sample)
    for name, report in reports.items():
        yield from verdicts.check_report(name, report)
    yield from (verdicts.check_interpreter(node, reports.get(node.name)) for node in nodes)
    yield from verdicts.check_network(sample, reports)


def _lines(error: Exception) -> tuple[str, str]:
    cause, _, advice = str(error).partition("\n")
    return cause, advice


def _from_error(check: str, error: SlotyardError, fix: str) -> Finding:
    cause, advice = _lines(error)
    return Finding(check, Level.ERROR, cause, advice or fix)


def _print(findings: Sequence[Finding]) -> None:
    for finding in findings:
        names = ", ".join(finding.nodes[:_NAMES_SHOWN])
        if len(finding.nodes) > _NAMES_SHOWN:
            names += f" and {len(finding.nodes) - _NAMES_SHOWN:,} more"
        lines = [f"{names}: {finding.message}" if names else finding.message]
        lines += [f"fix: {finding.fix}"] if finding.fix else []
        text = plain("\n".join(lines)).replace("\n", "\n" + " " * 26)
        level = coloured(f"{finding.level.replace('-', ' '):<12}", sys.stdout.isatty())
        print(f"{level} {finding.check:<12} {text}")
    counts = {level: sum(each.level is level for each in findings) for level in Level}
    parts = [counted(counts[each], each) for each in (Level.ERROR, Level.WARNING)]
    print(
        f"\n{', '.join(parts)}"
        + f", {counts[Level.NOT_CHECKED]} not checked" * bool(counts[Level.NOT_CHECKED])
    )
