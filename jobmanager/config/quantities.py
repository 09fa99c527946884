"""Reads and prints amounts of resources in the syntax of queues.yaml, which is stricter than a flag's."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Final

from jobmanager.config.sections import Section, closest
from jobmanager.core.config import Amounts
from jobmanager.core.names import printable, quoted
from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.resources import GPU_NAMES, GPU_TYPE, GPUS, MEMORY, VCORE, describe

_LARGEST: Final = 2**63 - 1
_UNITS: Final = (
    {"": 1}
    | {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
    | {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}
)
_QUANTITY: Final = re.compile(r"([0-9]+)\s*([a-zA-Z]*)", re.ASCII)
_NEAR_MISS: Final = re.compile(r"([0-9]{0,20}\.?[0-9]{1,20})\s*(?:([kmgtpe])(i?))?b?", re.ASCII | re.I)
_MEANT: Final = dict.fromkeys(("cpu", "cpus", "core", "cores"), VCORE) | dict.fromkeys(("mem", "ram"), MEMORY)


class InvalidQuantity(InvalidRequest):
    """Its message follows the name of the key, as in: is "4GB", which is not a quantity."""


@dataclass(frozen=True, slots=True)
class Written:
    """The amounts of one resource map that could be read."""

    amounts: Amounts = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    in_doubt: bool = False


def parse_quantity(resource: str, text: str) -> int:
    """An amount in base units: thousandths of a CPU for vcore, and otherwise ones."""
    units = {unit: 1000 * size for unit, size in _UNITS.items()} | {"m": 1} if resource == VCORE else _UNITS
    match = _QUANTITY.fullmatch(text.strip())
    if match is None or match[2] not in units:
        found = f"{quoted(text)}, which is not a quantity" if text.strip() else "empty"
        raise InvalidQuantity(f"is {found}{_advice(resource, text.strip())}")
    digits = match[1].lstrip("0") or "0"
    if len(digits) > len(str(_LARGEST)) or int(digits) * units[match[2]] > _LARGEST:
        raise InvalidQuantity(
            f"is {quoted(text)}, which passes the limit of 2^63 - 1\nleave it out for no limit"
        )
    return int(digits) * units[match[2]]


def format_quantity(resource: str, amount: int) -> str:
    """The shortest text that reads back as exactly this amount."""
    if resource == VCORE:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    units = _UNITS if resource == MEMORY else {"": 1}
    return min((f"{amount // size}{unit}" for unit, size in units.items() if amount % size == 0), key=len)


def in_words(resource: str, amount: int) -> str:
    """Exact, so that two amounts that differ never read the same."""
    if resource == GPUS or resource.startswith(GPU_TYPE):
        return f"{amount} {printable(resource)}"
    if resource != MEMORY:
        return describe(printable(resource), amount)
    text = format_quantity(resource, amount)
    return f"{text} bytes of memory" if text.isdigit() else f"{text} of memory"


def read_amounts(owner: Section, key: str) -> Written:
    section = owner.section(key)
    amounts: dict[str, int] = {}
    for name in section.written():
        if not name or len(name) > limits.NAME_LENGTH:
            section.refuse(name, f"needs a resource's name of 1 to {limits.NAME_LENGTH} characters")
            continue
        if ":" in name and not section.has(name):
            section.refuse(name, "has no amount\nput a space after the colon")
            continue
        warn_if_misnamed(section, name)
        try:
            amounts[name] = parse_quantity(name, section.text(name))
        except InvalidQuantity as error:
            section.refuse(name, str(error))
        else:
            _warn_if_tiny(section, name, amounts[name])
    if all(name in amounts for name in GPU_NAMES):
        section.warn(GPU_NAMES[1], f"counts the same GPUs on TaskManagers as {GPU_NAMES[0]}\nkeep only one")
    lines = {name: section.line_of(name) for name in amounts}
    return Written(amounts, lines, owner.in_doubt(key) or section.in_doubt())


def warn_if_misnamed(section: Section, name: str) -> None:
    if name not in (VCORE, MEMORY) and (meant := _MEANT.get(name.lower(), closest(name, (VCORE, MEMORY)))):
        usual = "CPUs" if meant == VCORE else "memory"
        section.warn(name, f'counts a resource called {quoted(name)}, not {usual} (did you mean "{meant}"?)')
    elif name not in GPU_NAMES and name.lower().removesuffix("s") in GPU_NAMES:
        section.warn(name, f'does not count whole GPUs (did you mean "{name.lower().removesuffix("s")}"?)')


def _warn_if_tiny(section: Section, name: str, amount: int) -> None:
    digits = re.sub(r"\D", "", section.text(name)).lstrip("0")
    if name == MEMORY and 0 < amount < limits.MIB:
        section.warn(name, f"is only {amount:,} bytes\nfor more, give a unit, as in {digits}Mi or {digits}Gi")
    elif name == VCORE and 0 < amount < limits.LEAST_CPUS * 1000:
        section.warn(name, f"is only {describe(name, amount)}\nfor whole CPUs, write {digits} without the m")


def _advice(resource: str, text: str) -> str:
    if match := _NEAR_MISS.fullmatch(text):
        number, prefix, binary = Fraction(match[1]), (match[2] or "").lower(), match[3]
        if resource == VCORE:
            amount = number * (1000 if not prefix else 1 if prefix == "m" else 0)
        elif resource == MEMORY and prefix:
            amount = number * (1024 if binary else 1000) ** ("kmgtpe".index(prefix) + 1)
        else:
            amount = Fraction(0)
        if 0 < amount <= _LARGEST and amount.denominator == 1:
            return f' (did you mean "{format_quantity(resource, int(amount))}"?)'
    examples = {VCORE: "4 or 500m", MEMORY: "512Mi, 4Gi or 4G"}.get(resource, "4")
    return f"\nwrite a whole number with no sign, as in {examples}"
