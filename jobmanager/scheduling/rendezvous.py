"""The variables by which the members of a gang find one another."""

from collections import Counter
from collections.abc import Sequence

from jobmanager.instances.instance import Instance
from jobmanager.scheduling.events import PortLeased


def variables(nodes: Sequence[Instance], lease: PortLeased) -> list[dict[str, str]]:
    """For each rank, given each rank's node. Rank 0 is the one to listen."""
    sizes, seen = Counter(nodes), Counter[Instance]()
    node_ranks = {node: rank for rank, node in enumerate(sizes)}
    address, port, world = _address(nodes, lease.address), str(lease.port), str(len(nodes))
    members = []
    for rank, node in enumerate(nodes):
        members.append(
            {
                "RANK": str(rank),
                "WORLD_SIZE": world,
                "NODE_RANK": str(node_ranks[node]),
                "LOCAL_RANK": str(seen[node]),
                "LOCAL_WORLD_SIZE": str(sizes[node]),
                "MASTER_ADDR": address,
                "MASTER_PORT": port,
                # torchrun takes its flags from these. To it, each member is a node.
                "PET_NNODES": world,
                "PET_NODE_RANK": str(rank),
                "PET_MASTER_ADDR": address,
                "PET_MASTER_PORT": port,
            }
        )
        seen[node] += 1
    return members


def _address(nodes: Sequence[Instance], offered: str) -> str:
    """A node beside the JobManager may know itself only by loopback, which is no use to other machines."""
    first = nodes[0].registration.location
    is_loopback = offered.startswith("127.") or offered == "::1"
    one_machine = all(node.registration.location.host == first.host for node in nodes)
    return offered if offered and (one_machine or not is_loopback) else first.address
