"""The verbs for queues.yaml: config check, config apply and config show."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from jobmanager.config.loading import Problem, format_problem, load
from jobmanager.core.config import DEFAULT_PARTITION, Config, QueueConfig
from slotyard.yaml_nodes import read_text
from slotyard_cli.flags import AccessFile, Address, Debug, Json
from slotyard_cli.terminal import complain, counted, plain, print_json, say

config = typer.Typer(
    help="Check, apply or show queues.yaml, which says how teams share the cluster.\n\n"
    "Example: slotyard config check queues.yaml",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_File = Annotated[Path, typer.Argument(metavar="FILE", help="A queues.yaml.", show_default=False)]


@config.command()
def check(file: _File, json: Json = False, debug: Debug = False) -> None:
    """List every mistake in a queues.yaml or a providers file. This needs no cluster.

    Example: slotyard config check queues.yaml
    """
    text = read_text(file)
    if _is_for_providers(text):
        _check_providers(file, json)
        return
    loaded = load(text)
    if json:
        print_json({"file": str(file), "valid": loaded.config is not None, "problems": loaded.problems})
    else:
        print_problems(file, loaded.problems)
        if loaded.config is None:
            say(f"{file} has {_tally(loaded.problems)}")
        else:
            warnings = f", with {_tally(loaded.problems)}" if loaded.problems else ""
            usable = any(each.name == DEFAULT_PARTITION for each in loaded.config.partitions)
            refused = (
                f'is well formed, but a JobManager refuses it, as no partition is named "{DEFAULT_PARTITION}"'
            )
            print(plain(f"{file} {f'is valid{warnings}' if usable else refused}: {_summary(loaded.config)}"))
            for each in loaded.config.partitions:
                print(plain(f"partition {each.name}: backfill {each.backfill}, node order {each.node_order}"))
    if loaded.config is None:
        raise typer.Exit(2)


@config.command()
def apply(
    file: _File, json: Json = False, access: AccessFile = None, address: Address = None, debug: Debug = False
) -> None:
    """Put a queues.yaml in force on a running cluster, and show what changed.

    If the file has errors, the old one stays in force.

    Example: slotyard config apply queues.yaml
    """
    # Imported here, so that `check` does not wait for gRPC to load.
    from slotyard.client import Client, session_of
    from slotyard.wire.v1 import queues_pb2 as pb

    request = pb.Config(text=read_text(file))
    with Client(access, address=address) as client:
        session = session_of(client)
        # Sent again after a break, it would report that nothing had changed.
        answer = session.call(session.queues.ApplyConfig, request, repeatable=False)
    problems = [Problem(each.line, each.message, each.warning) for each in answer.problems]
    changes = list(answer.changes)
    if json:
        print_json({"file": str(file), "applied": answer.applied, "problems": problems, "changes": changes})
    else:
        print_problems(file, problems)
        if answer.applied:
            outcome = f"{counted(len(changes), 'change')}:" if changes else "no changes"
            print(plain("\n  ".join([f"{file} is in force, with {outcome}", *changes])))
        else:
            say(f"{file} has {_tally(problems)}, so nothing changed: the old file stays in force")
    if not answer.applied:
        raise typer.Exit(2)


@config.command()
def show(
    json: Json = False, access: AccessFile = None, address: Address = None, debug: Debug = False
) -> None:
    """Print the queues.yaml that is in force.

    Example: slotyard config show > queues.yaml
    """
    from slotyard.client import Client, session_of
    from slotyard.wire.v1 import queues_pb2 as pb

    with Client(access, address=address) as client:
        session = session_of(client)
        text = session.call(session.queues.GetConfig, pb.GetConfigRequest()).text
    if json:
        print_json({"text": text})
    elif text:
        # YAML reads each of these as the end of a line, and `plain` would escape it.
        lines = text.replace("\r\n", "\n").replace("\r", "\n").replace("\x85", "\n")
        print(plain(lines.removesuffix("\n")))
    else:
        say("no queues.yaml is in force: there is one queue, root.default, open to all and shared fairly")


def _is_for_providers(text: str) -> bool:
    """A pool's own key gives the file away if `pools` is misspelt."""

    def has(key: str, before: str = r"^(\{\s*)?") -> bool:
        return re.search(rf"""{before}["']?{key}["']?\s*:""", text, re.MULTILINE) is not None

    return has("pools") or (not has("partitions") and (has("pool") or has("provider", r"^[^#\n]*?\b")))


def _check_providers(file: Path, json: bool) -> None:
    from jobmanager.providers.file import check_providers

    found, mistakes = check_providers(file)
    problems = [Problem(line, message, False) for line, message in mistakes]
    if json:
        print_json({"file": str(file), "valid": not problems, "problems": problems})
    elif problems:
        print_problems(file, problems)
        say(f"{file} has {_tally(problems)}")
    else:
        print(plain(f"{file} is valid: {counted(len(found.pools), 'pool')}"))
        for pool in found.pools:
            size = pool.model().capacity
            print(
                plain(f"  {pool.name}: {pool.min} to {pool.max:,} {pool.provider} workers, each with {size}")
            )
    if problems:
        raise typer.Exit(2)


def print_problems(file: Path, problems: Sequence[Problem]) -> None:
    for each in problems:
        complain("warning" if each.warning else "error", format_problem(str(file), each.line, each.message))


def _tally(problems: Sequence[Problem]) -> str:
    warnings = sum(each.warning for each in problems)
    counts = ((len(problems) - warnings, "error"), (warnings, "warning"))
    return " and ".join(counted(count, noun) for count, noun in counts if count)


def _summary(found: Config) -> str:
    queues = sum(_size(partition.root) for partition in found.partitions)
    rules = sum(len(partition.rules) for partition in found.partitions)
    counts = ((len(found.partitions), "partition"), (queues, "queue"), (rules, "placement rule"))
    return ", ".join(counted(count, noun) for count, noun in counts)


def _size(queue: QueueConfig) -> int:
    return 1 + sum(map(_size, queue.children))
