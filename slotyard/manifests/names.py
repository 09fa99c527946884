"""The ways in which a person may write the name of a pod or a Deployment."""

from collections.abc import Sequence
from typing import Final

from slotyard.errors import InvalidRequest

_KINDS: Final = {"pod": ("pod", "pods", "po"), "deployment": ("deployment", "deployments", "deploy")}
_LISTED: Final = 10


def spellings(name: str) -> set[str]:
    """For NAMESPACE/KIND/NAME, in lower case: with and without the namespace, and the kind as in kubectl."""
    namespace, kind, own = name.lower().split("/", 2)
    local = [own, *(f"{each}/{own}" for each in _KINDS[kind])]
    return {*local, *(f"{namespace}/{each}" for each in local)}


def full_name_of_pod(name: str) -> str:
    """From NAMESPACE/NAME."""
    return name.replace("/", "/pod/", 1)


def ambiguous(written: str, candidates: Sequence[str]) -> InvalidRequest:
    listed = ", ".join(each[:300] for each in candidates[:_LISTED])
    more = f", and {len(candidates) - _LISTED:,} more" if len(candidates) > _LISTED else ""
    return InvalidRequest(f"{written[:300]!r} could mean {listed}{more}\nname one of them")
