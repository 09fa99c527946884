"""The verbs that show how the cluster is shared: queues and apps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from slotyard.client import Client
from slotyard.status import ApplicationStatus, QueueStatus
from slotyard_cli.flags import AccessFile, Address, Debug, Json
from slotyard_cli.terminal import plain, print_json_array, print_table
from slotyard_cli.wording import brief


def queues(
    json: Json = False, access: AccessFile = None, address: Address = None, debug: Debug = False
) -> None:
    """Draw the tree of queues, with what each is guaranteed, uses, borrows and waits for.

    Example: slotyard queues
    """
    with Client(access, address=address) as client:
        found = client.queues()
    if json:
        print_json_array(found)
        return
    partitions = [(name, list(tree)) for name, tree in groupby(found, key=lambda queue: queue.partition)]
    for number, (partition, tree) in enumerate(partitions):
        if len(partitions) > 1:
            print("\n" * bool(number) + plain(f"partition {partition}"))
        print_table(
            ["QUEUE", "GUARANTEED", "MAX", "USED", "BORROWED", "WAITING", "APPS"],
            map(_queue_row, branches([queue.name for queue in tree]), tree),
        )


def apps(
    json: Json = False, access: AccessFile = None, address: Address = None, debug: Debug = False
) -> None:
    """List the applications: those of jobs, and those that shims have added.

    Example: slotyard apps --json
    """
    with Client(access, address=address) as client:
        found = client.apps()
    if json:
        print_json_array(found)
        return
    resizing = any(held.wanted != held.granted for each in found for held in each.allocations)
    print_table(
        [
            "ID",
            "USER",
            "PARTITION",
            "QUEUE",
            "STATE",
            "REQUESTED",
            "GRANTED",
            *["WANTED"] * resizing,
            "WAITING",
        ],
        (_application_row(each, resizing) for each in found),
    )


def branches(paths: Sequence[str]) -> Iterator[str]:
    """Each path's last part, behind the lines that join it to its parent. Paths come depth first."""
    youngest = {path.rpartition(".")[0]: path for path in paths}
    indents: dict[str, str] = {}
    for path in paths:
        parent, _, name = path.rpartition(".")
        if parent not in indents:
            indents[path] = ""
            yield path
        else:
            last = youngest[parent] == path
            indents[path] = indents[parent] + ("   " if last else "│  ")
            yield f"{indents[parent]}{'└─' if last else '├─'} {name}"


def _queue_row(branch: str, queue: QueueStatus) -> list[str]:
    remarks = ["dynamic"] * queue.dynamic + [queue.state.lower()] * (queue.state != "Active")
    limit = f" ({queue.running_applications} of {queue.max_applications} running)"
    return [
        f"{branch} ({', '.join(remarks)})" if remarks else branch,
        brief(queue.guaranteed),
        brief(queue.max, with_zeros=True),
        brief(queue.allocated),
        brief(queue.borrowed),
        brief(queue.pending),
        str(queue.applications) + (limit if queue.max_applications else ""),
    ]


def _application_row(each: ApplicationStatus, resizing: bool) -> list[str]:
    return [
        each.id,
        each.user,
        each.partition,
        each.queue or "-",
        each.state,
        _total(held.requested for held in each.allocations),
        _total(held.granted for held in each.allocations),
        *[_total(held.wanted for held in each.allocations)] * resizing,
        brief(each.pending),
    ]


def _total(parts: Iterable[Mapping[str, float]]) -> str:
    total: dict[str, float] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = round(total.get(name, 0) + amount, 3)
    return brief(total)
