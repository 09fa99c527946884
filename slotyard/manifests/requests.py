"""Reads the resources that containers, pods and task groups ask for."""

from fractions import Fraction
from typing import Final

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.manifests.fields import Fields
from slotyard.manifests.quantities import Amounts, parse_quantity, whole_units
from slotyard.resources import VCORE
from slotyard.wire.checks import check_word
from slotyard.yaml_nodes import suggest

_LEAST_VCORE: Final = round(limits.LEAST_CPUS * 1000)
_MOST_VCORE: Final = 1000 * 1_000_000
_NOT_OFFERED: Final = ("ephemeral-storage", "pods")
_MISNAMED: Final = {"cpus": "cpu", "vcore": "cpu", "vcores": "cpu", "mem": "memory"}


def read_requests(owner: Fields) -> Amounts:
    """The requests under `resources`."""
    resources = owner.child("resources", ("requests", "limits", "claims"))
    resources.refuse("claims", "ask for a named resource instead")
    requests, bounds = resources.child("requests"), resources.child("limits")
    resources.ignore(["limits"])
    for name in bounds.names():
        if name not in requests and name not in _NOT_OFFERED:
            bounds.note(name, f"{name[:80]} has a limit and no request, and only requests are reserved")
    return read_amounts(requests)


def read_amounts(fields: Fields) -> Amounts:
    fields.ignore(_NOT_OFFERED)
    amounts: dict[str, Fraction] = {}
    for name in fields.names():
        fields.findings.check(fields.line(name), check_word, "the resource", name)
        # Any other name is a resource that nodes may declare, so a slip would wait for ever.
        if name not in ("cpu", "memory") and (hint := _built_in_like(name)):
            fields.error(name, f'unknown resource "{name}"{hint}')
        try:
            amount = parse_quantity(fields.text(name))
        except InvalidRequest as error:
            fields.error(name, f"{name[:80]}: {error}")
            continue
        if name == "memory" and 0 < amount < limits.MIB:
            fields.note(
                name, f"memory: {fields.text(name)} is {float(amount):g} bytes; megabytes are M or Mi"
            )
        if name not in _NOT_OFFERED:
            amounts[name] = amount
    return amounts


def to_ask(amounts: Amounts, owner: Fields) -> dict[str, int]:
    """Every allocation may hold a process, so none has less than the smallest slot."""
    units = whole_units(amounts)
    units[VCORE] = max(units.get(VCORE, 0), _LEAST_VCORE)
    if units[VCORE] > _MOST_VCORE or max(units.values()) > limits.AMOUNT:
        owner.error(
            "", f"the requests pass the limit of 1,000,000 CPUs, or of {limits.AMOUNT:,} of a resource"
        )
    return units


def _built_in_like(name: str) -> str:
    meant = _MISNAMED.get(name.lower(), name.lower())
    if meant == "cpu":
        return suggest(meant, ["cpu"])
    return suggest(meant, ["memory"]) if meant.startswith("me") and len(meant) < 8 else ""
